"""Align a Hugging Face model, ours or another's, with trl's DPOTrainer."""

from dataclasses import dataclass
from pathlib import Path

import torch

from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.devices import autocast, choose_device, choose_dtype
from xihe.base.flags import REQUIRED, option
from xihe.dataset import train_and_validation
from xihe.objectives.dpo import DPO, PAIR_LENGTH, pair_log_probs
from xihe.store.artifact import short_name
from xihe.training.divergence import chosen_token_loss
from xihe.training.options import RunOptions
from xihe.training.run import RunResult
from xihe.training.updates import DatasetUpdates


@dataclass(kw_only=True)
class Options(DPO, RunOptions):
    model_path: str = option(REQUIRED, "a folder from convert_model.py, another model's folder, or a hub name")
    save_dir: Path = option(Path("out"), "the result goes in trl/ under this folder")
    save_as: str = option("DPO", "a name for the result")
    max_seq_len: int = option(PAIR_LENGTH, "tokens per chat; longer pairs are dropped", at_least=1, at_most=32768)
    learning_rate: float = option(1e-6, "peak learning rate", above=0)


def main(options: Options) -> RunResult:
    from xihe.hf.dpo import dpo_trainer
    from xihe.hf.folder import ModelFolder
    from xihe.hf.models import load_model, load_their_tokenizer, load_tokenizer
    from xihe.hf.trainer import fit_with_trainer
    from xihe.hf.wrapper import HFModel
    from xihe.store.peft_metadata import base_fingerprint

    device, path = choose_device(options.device), options.model_path
    log(f"Starting from {path}")
    dtype, their_tokenizer = choose_dtype(options.dtype, device), load_their_tokenizer(path)
    tokenizer = load_tokenizer(path, their_tokenizer)
    train, validation = train_and_validation("pair", tokenizer, options)
    model, reference = (load_model(path, device, torch.float32) for _ in range(2))  # half would round the steps away
    with autocast(device, dtype):
        one_by_one = [[row] for row in range(len(validation))]
        validation.reference.copy_(pair_log_probs(HFModel(reference), validation, one_by_one))
    target = ModelFolder(options.save_dir, short_name(path), f"TRL-{options.save_as}", model, path)
    build = dpo_trainer(train, reference, their_tokenizer, options)
    source, base = DatasetUpdates(train, validation, options), {"base_fingerprint": base_fingerprint(path)}
    watch = chosen_token_loss(options.beta, options.length_normalize)
    return fit_with_trainer(build, model, source, options.loss, target, dtype, base, watch)


if __name__ == "__main__":
    run(main, Options)
