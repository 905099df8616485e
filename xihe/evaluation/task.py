"""One entry of the comparison: samples that are read once, and that every model is then scored on."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xihe.evaluation.options import EvalOptions
from xihe.evaluation.seen import Seen
from xihe.interfaces import LanguageModel
from xihe.tokenizer import Tokenizer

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


class Task(ABC):
    entry: Entry
    counts: dict[str, Any]  # COUNTS
    hashes: np.ndarray  # [rows, n]; a row was trained on if any of its hashes was
    can_rule_out = True  # whether finding no hash shows that a row was not trained on

    @abstractmethod
    def score(self, model: LanguageModel, chat: bool) -> Scores: ...

    def overlap(self, seen: Seen) -> Scores:
        """`in_training` is None when the count is only a lower bound."""
        found = int(seen.find(self.hashes).any(axis=1).sum())
        is_exact = (seen.complete and self.can_rule_out) or found == len(self.hashes)
        return {"in_training": found if is_exact else None, "in_training_at_least": found}


def loss_scores(loss: float, tokens: int, size: int) -> Scores:
    """From the mean loss of `tokens` targets that spell `size` bytes."""
    if not loss < 700:  # nan too; past this, the perplexity overflows
        raise FloatingPointError(f"the loss is {loss:.4g}")
    bits_per_byte = loss * tokens / math.log(2) / size
    return {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": bits_per_byte, "tokens": tokens, "bytes": size}


def chance_scores(accuracy: float, count: int, chance: float) -> Scores:
    """What a guess scores, and Wilson's 95% interval, which unlike the normal one holds for few samples."""
    pull = 1.959964**2 / count
    centre = (accuracy + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * accuracy * (1 - accuracy) + pull**2 / 4) / (1 + pull)
    return {"chance": chance, "accuracy_interval": [max(0.0, centre - reach), min(1.0, centre + reach)]}
