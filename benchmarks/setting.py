"""The flags of benchmarks.speed, and how they reach both sides of a comparison."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from xihe import ROOT
from xihe.base.devices import DEVICE_HELP, WIDE_ENOUGH_FOR_BF16, DType, choose_device, choose_dtype
from xihe.base.flags import Flags, option


@dataclass(kw_only=True)
class Setting(Flags):
    only: str | None = option(None, "comparisons to run, with commas (default: all that have their data)")
    text: list[str] | None = option(None, "documents, for time_to_loss and memory")
    chats: list[str] | None = option(None, "chats, for sft")
    pairs: list[str] | None = option(None, "preference pairs, for dpo")
    table: Path | None = option(None, "a file of short chats, for the tune comparisons")
    question_fields: str = option("", "that file's columns with the question, if it has names of its own")
    answer_field: str = option("", "its column with the answer")
    model_path: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "the model that they tune, and that sampling uses")
    updates: int = option(48, "in their epoch, of 32 chats each", at_least=2)
    attention: Literal["sdpa", "eager"] | None = option(None, "the peers' in training (default: the faster one)")
    baseline: Path | None = option(None, "another checkout of Xihe, to add to the tune and busy comparisons")
    long_steps: int = option(1000, "updates of the memory comparison", at_least=1)
    device: str = option("auto", DEVICE_HELP)
    dtype: DType = option("auto", "training precision of both sides")
    compile: Literal["on", "off"] = option("off", "torch.compile on both sides of the step and chats comparisons")
    flash: bool = option(True, "let both sides use FlashAttention, which a T4 and Windows lack")
    batch_size: int = option(8, "samples per update in the step and chats comparisons", at_least=1)
    max_seq_len: int = option(512, "tokens per sample in the step comparisons", at_least=1, at_most=32768)
    samples: int = option(12, "timed turns of each step, decode and start comparison", at_least=1)
    prompt_tokens: int = option(16, "of each prompt in decode, sampling and serve", at_least=1, at_most=2000)
    llama_cpp_builds: list[str] | None = option(None, "folders with a further llama-batched-bench each, for decode")
    repeats: int = option(3, "runs of sft and dpo, updates of grpo, and epochs of the chats comparisons", at_least=1)
    peer_steps: int = option(1000, "updates of the peer in time_to_loss", at_least=10)
    peer_rates: str = option("1e-3,2e-3,4e-3", "the learning rates that it tries there")
    peak_tflops: float | None = option(
        None, "the card's rated speed, to show utilisation; an H100 SXM has 989", above=0
    )
    json: bool = option(False, "print JSON instead of a table")
    output_path: Path = option(Path("out/benchmarks"), "folder for speed.json and time-to-loss.png", alias="output_dir")

    def precision(self) -> torch.dtype:
        """What Xihe would train these shapes in. The peers get the same."""
        return choose_dtype(self.dtype, choose_device(self.device), WIDE_ENOUGH_FOR_BF16)

    @property
    def launcher(self) -> list[str]:
        return [] if self.flash else ["-m", "benchmarks.without_flash"]

    def flags(self, **settings: Any) -> list[str]:
        settings = {"device": self.device, "dtype": str(self.precision()).removeprefix("torch.")} | settings
        words = []
        for name, value in settings.items():
            if value is not False:
                words += [f"--{name}", *([] if value is True else value if isinstance(value, list) else [str(value)])]
        return words

    def ours(self, script: str, **settings: Any) -> list[str]:
        return [*self.launcher, str(ROOT / f"{script}.py"), *self.flags(**settings)]

    def peer(self, script: str, **settings: Any) -> list[str]:
        is_sdpa_slow = choose_device(self.device).type == "cpu" and self.precision() == torch.bfloat16
        settings["attention"] = self.attention or ("eager" if is_sdpa_slow else "sdpa")
        return [*self.launcher, "-m", f"benchmarks.peers.{script}", *self.flags(**settings)]
