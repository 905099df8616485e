"""A checkpoint: one .npz file that `numpy.load` opens without pickle.

It holds `params/NAME` for each weight, AdamW's `m/NAME` and `v/NAME` if it can be resumed, and `meta`, a JSON string.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpt_from_scratch.backend import to_numpy
from gpt_from_scratch.model import Config, Params
from gpt_from_scratch.storage import check_version, explain_read_errors
from gpt_from_scratch.tokenizer import Tokenizer
from xihe.base.errors import UserError
from xihe.base.files import atomic_write

VERSION = 1
GROUPS = ("params", "m", "v")


@dataclass
class Progress:
    settings: dict[str, Any]  # every setting that affects the run's result
    step: int = 0
    best_val_loss: float | None = None


@dataclass
class Checkpoint:
    config: Config
    tokenizer: Tokenizer
    progress: Progress
    params: Params
    m: Params = field(default_factory=dict)
    v: Params = field(default_factory=dict)

    def save(self, path: Path) -> None:
        meta = {
            "version": VERSION,
            "config": asdict(self.config),
            "tokenizer": self.tokenizer.to_json(),
            "progress": asdict(self.progress),
        }
        arrays: dict[str, Any] = {
            f"{group}/{name}": to_numpy(array) for group in GROUPS for name, array in getattr(self, group).items()
        }
        with atomic_write(path) as file:
            np.savez(file, meta=json.dumps(meta), **arrays)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        with explain_read_errors(path, "train"), path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            meta = json.loads(stored["meta"].item())
            check_version(meta, VERSION, path)
            groups: dict[str, Params] = {group: {} for group in GROUPS}
            for key in stored.files:
                if key != "meta":
                    group, name = key.split("/")
                    groups[group][name] = stored[key]
            tokenizer = Tokenizer.from_json(meta["tokenizer"])
            return cls(Config(**meta["config"]), tokenizer, Progress(**meta["progress"]), **groups)

    def check_tokenizer(self, tokenizer: Tokenizer, data_dir: Path) -> None:
        if tokenizer.tokens != self.tokenizer.tokens:
            raise UserError(
                f"{data_dir} has a different tokenizer from the checkpoint, so its ids mean other tokens.\n"
                "Prepare it with --tokenizer-in, naming the tokenizer.json that the checkpoint was trained with"
            )
