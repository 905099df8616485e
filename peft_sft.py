"""Fine-tune a Hugging Face model, ours or another's, with the real peft and Trainer."""

from dataclasses import dataclass
from pathlib import Path

import torch

from dataset import train_and_validation
from xihe.cli import REQUIRED, option, run
from xihe.devices import choose_device, choose_dtype
from xihe.errors import UserError
from xihe.hf.methods import RATES, MethodOptions, adapt
from xihe.training.objective import next_token_loss
from xihe.training.options import RunOptions


@dataclass(kw_only=True)
class Options(MethodOptions, RunOptions):
    model_path: str = option(REQUIRED, "a folder from convert_model.py, another model's folder, or a hub name")
    save_dir: Path = option(Path("out"), "the adapter goes in peft/ under this folder")
    adapter_name: str | None = option(None, "a name for the adapter (default: the method)")
    learning_rate: float = option(None, "the peak rate (default: one that suits the method)", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.learning_rate = self.learning_rate or RATES[self.method]
        if self.method == "prefix" and self.gradient_checkpointing:
            raise UserError("peft's prefix tuning fails with --gradient_checkpointing. prefix_sft.py supports it")


def main(options: Options) -> None:
    import accelerate  # noqa: F401  # first, so that a missing library is named before any work
    import peft  # noqa: F401

    from xihe.hf.folder import PeftFolder, short_name
    from xihe.hf.models import load_model, load_tokenizer
    from xihe.hf.notes import base_fingerprint
    from xihe.hf.trainer import fit_with_trainer, sft_trainer

    device, path, four_bit = choose_device(options.device), options.model_path, options.method == "qlora"
    dtype = choose_dtype(options.dtype, device)
    tokenizer = load_tokenizer(path)
    train, validation = train_and_validation("chat", tokenizer, options)
    base = load_model(path, device, dtype, four_bit)
    torch.manual_seed(options.seed)
    model = adapt(base, tokenizer.inner, options, path)
    target = PeftFolder(options.save_dir, short_name(path), f"PEFT-{options.adapter_name or options.method}", model)
    notes = {"four_bit": four_bit, "base_fingerprint": base_fingerprint(path)}
    fit_with_trainer(sft_trainer(train), model, train, validation, next_token_loss, options, target, dtype, notes)


if __name__ == "__main__":
    run(main, Options)
