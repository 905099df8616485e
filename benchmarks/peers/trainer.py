"""What the peers share: the Trainer's settings, and a log line per update."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers
from torch.utils.data import Sampler
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.peers.models import stock_device
from xihe.base.console import log
from xihe.base.flags import Flags, option
from xihe.dataset import train_and_validation
from xihe.hf.trainer import IGNORED, on_one_card
from xihe.store.checkpoint import Checkpoint
from xihe.training.options import TrainOptions


@dataclass(kw_only=True)
class PeerFlags(Flags):
    attention: str = option("sdpa", "transformers' name for it")


def arguments(config: Any, options: TrainOptions, **more: Any) -> Any:
    """Fused AdamW, warm-up and linear decay. Nothing is saved or validated on the way, which favours the peer."""
    device = stock_device(options.device)
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)
    settings = {
        "output_dir": str(options.save_dir / "peer"),
        "num_train_epochs": options.epochs or 1,
        "max_steps": options.max_steps or -1,
        "per_device_train_batch_size": options.batch_size,
        "learning_rate": options.learning_rate,
        "warmup_steps": 0.05,
        "optim": "adamw_torch_fused",
        "adam_beta2": 0.95,
        "weight_decay": options.weight_decay,
        "seed": options.seed,
        "use_cpu": device.type == "cpu",
        "bf16": options.dtype == "bfloat16",
        "fp16": options.dtype == "float16",
        "torch_compile": options.compile == "on",
        "dataloader_pin_memory": device.type == "cuda",
        "logging_steps": options.log_interval,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if hasattr(config, "activation_checkpointing"):  # trl turns it on, unless it is told otherwise
        settings["activation_checkpointing"] = options.gradient_checkpointing
    return on_one_card(config(**settings, **more))


def labelled_rows(source: Checkpoint, options: TrainOptions) -> list[dict[str, list[int]]]:
    """Our chats' tokens, with labels for our targets alone."""
    data, _ = train_and_validation("chat", source.tokenizer(), options)
    length = options.max_seq_len
    samples = [(tokens[:length], is_target[:length]) for tokens, is_target in map(data.__getitem__, range(len(data)))]
    return [{"input_ids": ids.tolist(), "labels": np.where(mask, ids, IGNORED).tolist()} for ids, mask in samples]


class _ByLength(Sampler[int]):
    def __init__(self, lengths: list[int], batch_size: int) -> None:
        self.lengths, self.batch_size = lengths, batch_size

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        return iter(get_length_grouped_indices(self.lengths, self.batch_size, mega_batch_mult=50))


def group_by_length(trainer: Any, lengths: list[int]) -> None:
    """Sort 50 batches at a time, as the Trainer does on large data. On data as small as ours it would sort fewer."""
    trainer._get_train_sampler = lambda *_: _ByLength(lengths, trainer.args.train_batch_size)


class _Log(transformers.TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs:
            log(f"step {state.global_step}/{state.max_steps}  loss {float(logs['loss']):.4f}")


def train(trainer: transformers.Trainer) -> None:
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(_Log())
    trainer.train()
