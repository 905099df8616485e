"""Hashes of all that a set of weights was trained on, kept with its run so that they outlive the data files.

A run's seen/ folder has one array for its own data and one for each stage before it. So it stays true when an
earlier role is trained again or removed.
"""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xihe.base.console import log
from xihe.base.files import atomic_folder, read_json, write_json
from xihe.data.cache import HASH, digest
from xihe.store.artifact import record_of

FORMAT_VERSION = 1


def question_hashes(questions: Sequence[str]) -> np.ndarray:
    """The same hashes that the token cache gives to the chats that open with these questions."""
    return np.array([digest(question.encode()) for question in questions], HASH)


@dataclass(frozen=True)
class Seen:
    stages: tuple[Path, ...] = ()  # each holds sorted hashes
    complete: bool = True  # False if any stage left none

    @classmethod
    def by(cls, run_dir: Path) -> "Seen":
        folder = record_of(run_dir) / "seen"
        try:
            index = read_json(folder / "index.json")
            if index["format_version"] != FORMAT_VERSION:
                raise ValueError("it needs a newer Xihe")
            stages = tuple(folder / f"{number}.npy" for number in range(index["stages"]))
            for stage in stages:
                hashes = np.load(stage, mmap_mode="r")
                if not (hashes[:-1] < hashes[1:]).all():  # damage to sorted hashes puts them out of order
                    raise ValueError(f"{stage.name} is damaged")
            return cls(stages, index["complete"])
        except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
            if folder.exists():
                log(f"{folder} cannot be read ({error}), so what that run was trained on is unknown.")
            return cls(complete=False)

    def find(self, hashes: np.ndarray) -> np.ndarray:
        """Which of these were trained on. The arrays are searched on disk."""
        found = np.zeros(hashes.shape, bool)
        for known in (np.load(stage, mmap_mode="r") for stage in self.stages):
            found |= known[np.searchsorted(known, hashes).clip(max=len(known) - 1)] == hashes
        return found

    def write(self, run_dir: Path, *own: np.ndarray) -> None:
        """Pass these stages on to a new run, and add the hashes of its own data."""
        with atomic_folder(run_dir / "seen") as folder:
            for number, stage in enumerate(self.stages):
                try:
                    os.link(stage, folder / f"{number}.npy")  # a corpus's hashes can outweigh an adapter
                except OSError:  # a file system without hard links
                    shutil.copy(stage, folder / f"{number}.npy")
            for number, hashes in enumerate(own, len(self.stages)):
                np.save(folder / f"{number}.npy", np.unique(hashes))
            index = {"stages": len(self.stages) + len(own), "complete": self.complete}
            write_json(folder / "index.json", {"format_version": FORMAT_VERSION, **index})
            shutil.rmtree(run_dir / "seen", ignore_errors=True)  # that of a resumed run whose data was misread
