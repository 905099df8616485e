"""Fine-tuning on chats of unequal length, against transformers' Trainer with its batches grouped by length."""

import random
from pathlib import Path
from typing import Any

from benchmarks.figures import OURS, Figure
from benchmarks.setting import Setting
from benchmarks.shapes import SHAPES, random_words, store_random_model
from benchmarks.turns import in_turns
from xihe.base.files import write_jsonl
from xihe.data.tokenizer import Tokenizer
from xihe.dataset import load_data
from xihe.model import XiheConfig

UPDATES = 32  # in an epoch. With fewer, the Trainer has too few chats to group


def write_chats(folder: Path, count: int) -> Path:
    """Lengths are log-normal, as those of real chats are, with a median near 150 tokens. Half of each is the answer."""
    rng, rows = random.Random(0), []
    for _ in range(count):
        words = min(round(rng.lognormvariate(3.7, 0.7)) + 1, 120)
        rows.append({"question": random_words(rng, words), "answer": random_words(rng, words)})
    write_jsonl(folder / "chats.jsonl", rows)
    return folder / "chats.jsonl"


def fine_tune(stage: str, shape: str, setting: Setting, folder: Path) -> list[Figure]:
    """A turn is an epoch, so that both sides are timed on the same tokens. The first is a warm-up."""
    store_random_model(XiheConfig(**SHAPES[shape]), folder)
    path = write_chats(folder, UPDATES * setting.batch_size)
    tokens = load_data([str(path)], Tokenizer.load(), 512, "chat").summary()["tokens"]
    flags: dict[str, Any] = {"data_path": path, "save_dir": folder, "init_from": "Instruct", "val_ratio": 0}
    flags |= {"batch_size": setting.batch_size, "max_seq_len": 512, "compile": setting.compile, "optimizer": "adamw"}
    flags |= {"epochs": 1 + setting.repeats, "log_interval": UPDATES, "save_interval": 10**6, "learning_rate": 1e-4}
    commands = {OURS: setting.ours(stage, **flags, **{"save_as": "Tuned"} if stage == "full_sft" else {})}
    if stage != "qlora_sft":  # the peer would need bitsandbytes
        commands["transformers"] = setting.peer("chats", **flags, **{"lora": True} if stage == "lora_sft" else {})
    rates = {
        who: [tokens / UPDATES / seconds for seconds in runner.step_seconds(1)]
        for who, runner in in_turns(commands).items()
    }
    return [
        Figure(f"Chats, {stage}.py, {shape}", "tokens/s", rates, {OURS: f"{tokens / UPDATES:,.0f} tokens an update"})
    ]
