"""One entry of the comparison: samples that are read once, and that every model is then scored on."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from xihe.base.errors import UserError
from xihe.data.formats import Layouts
from xihe.data.reader import Skipped, read_records
from xihe.data.tokenizer import Tokenizer
from xihe.evaluation.options import EvalOptions
from xihe.model import XiheForCausalLM
from xihe.store.seen import Seen

RecordT = TypeVar("RecordT")
Scores = dict[str, Any]
COUNTS = ("kind", "rows", "samples", "truncated", "dropped", "skipped")


@dataclass(frozen=True)
class Entry:
    """A file or folder that the user named, and how to read it."""

    path: Path
    files: list[Path]
    tokenizer: Tokenizer
    max_seq_len: int
    options: EvalOptions

    def subset(self, count: int) -> np.ndarray:
        """Which of `count` rows --max_samples takes, in their order."""
        order = np.random.default_rng(self.options.seed).permutation(count)
        return np.sort(order[: self.options.max_samples])

    @property
    def batch_size(self) -> int:
        return self.options.batch_size or 8


class Task(ABC):
    entry: Entry
    counts: dict[str, Any]  # COUNTS
    hashes: np.ndarray  # [rows, n]; a row was trained on if any of its hashes was
    can_rule_out = True  # whether finding no hash shows that a row was not trained on

    @abstractmethod
    def score(self, model: XiheForCausalLM, chat: bool) -> Scores: ...

    def overlap(self, seen: Seen) -> Scores:
        """`in_training` is None when the count is only a lower bound."""
        found = int(seen.find(self.hashes).any(axis=1).sum())
        is_exact = (seen.complete and self.can_rule_out) or found == len(self.hashes)
        return {"in_training": found if is_exact else None, "in_training_at_least": found}


def read_entry(entry: Entry, layouts: Layouts, parse: Callable[[Any], RecordT]) -> tuple[list[RecordT], int]:
    """Every row of an entry's files, and how many bad ones were skipped."""
    records: list[RecordT] = []
    bad, options = 0, entry.options
    for path in entry.files:
        skipped = Skipped()
        records += read_records(path, parse, skipped if options.skip_bad_rows else None, layouts, options.fields)
        skipped.report(path)
        bad += skipped.count
    return records, bad


def count_fitting(entry: Entry, kind: str, rows: int, fitting: int, skipped: int) -> dict[str, Any]:
    if not rows:
        raise UserError(f"{entry.path} holds no usable rows")
    if not fitting:
        raise UserError(f"{entry.path}: no row fits --max_seq_len {entry.max_seq_len}. Raise it")
    counts = {"rows": rows, "samples": fitting, "truncated": 0, "dropped": rows - fitting, "skipped": skipped}
    return {"kind": kind, **counts}


def loss_scores(loss: float, tokens: int, size: int) -> Scores:
    """From the mean loss of `tokens` targets that spell `size` bytes."""
    if not loss < 700:  # nan too; past this, the perplexity overflows
        raise FloatingPointError(f"the loss is {loss:.4g}")
    bits_per_byte = loss * tokens / math.log(2) / size
    return {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": bits_per_byte, "tokens": tokens, "bytes": size}


def wilson_interval(mean: float, count: int) -> list[float]:
    """95%. Unlike the normal interval, it holds for few samples. For scores between 0 and 1 it is a little wide."""
    z2_over_n = 1.959964**2 / count
    centre = (mean + z2_over_n / 2) / (1 + z2_over_n)
    half_width = math.sqrt(z2_over_n * mean * (1 - mean) + z2_over_n**2 / 4) / (1 + z2_over_n)
    return [max(0.0, centre - half_width), min(1.0, centre + half_width)]


def chance_scores(accuracy: float, count: int, chance: float) -> Scores:
    return {"chance": chance, "accuracy_interval": wilson_interval(accuracy, count)}
