"""Fine-tune a Hugging Face model, ours or another's, with the real peft and Trainer."""

from dataclasses import dataclass
from pathlib import Path

import torch

from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.devices import choose_device, choose_dtype
from xihe.base.errors import UserError
from xihe.base.flags import REQUIRED, option
from xihe.dataset import train_and_validation
from xihe.hf.methods import LEARNING_RATES, MethodOptions, adapt
from xihe.store.artifact import short_name
from xihe.training.objective import next_token_loss
from xihe.training.options import RunOptions
from xihe.training.run import RunResult
from xihe.training.updates import DatasetUpdates


@dataclass(kw_only=True)
class Options(MethodOptions, RunOptions):
    may_change_on_resume = RunOptions.may_change_on_resume | {"adapter_name"}

    model_path: str = option(REQUIRED, "a folder from convert_model.py, another model's folder, or a hub name")
    save_dir: Path = option(Path("out"), "the adapter goes in peft/ under this folder")
    adapter_name: str | None = option(None, "a name for the adapter (default: the method)")
    learning_rate: float = option(None, "peak learning rate (default: one that suits the method)", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.learning_rate = self.learning_rate or LEARNING_RATES[self.peft_method]
        if self.peft_method == "prefix" and self.gradient_checkpointing:
            raise UserError("peft's prefix tuning fails with --gradient_checkpointing. prefix_sft.py supports it")


def main(options: Options) -> RunResult:
    import accelerate  # noqa: F401  # first, so that a missing library is named before any work
    import peft  # noqa: F401

    from xihe.hf.folder import PeftFolder
    from xihe.hf.models import load_model, load_their_tokenizer, load_tokenizer
    from xihe.hf.trainer import fit_with_trainer, sft_trainer
    from xihe.store.peft_metadata import base_fingerprint

    device, path, four_bit = choose_device(options.device), options.model_path, options.peft_method == "qlora"
    log(f"Starting from {path}")
    dtype, their_tokenizer = choose_dtype(options.dtype, device), load_their_tokenizer(path)
    tokenizer = load_tokenizer(path, their_tokenizer)
    train, validation = train_and_validation("chat", tokenizer, options)
    base = load_model(path, device, dtype, four_bit)
    torch.manual_seed(options.seed)
    model = adapt(base, their_tokenizer, options, path)
    target = PeftFolder(
        options.save_dir, short_name(path), f"PEFT-{options.adapter_name or options.peft_method}", model
    )
    metadata = {"four_bit": four_bit, "base_fingerprint": base_fingerprint(path)}
    source = DatasetUpdates(train, validation, options)
    return fit_with_trainer(sft_trainer(train), model, source, next_token_loss, target, dtype, metadata)


if __name__ == "__main__":
    run(main, Options)
