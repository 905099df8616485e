"""Keys and values that need not be computed again: a system turn, a chat's history, the prompt of several answers."""

from collections.abc import Iterable
from typing import Any, NamedTuple

MAX_BYTES = 1 << 28


class Cached(NamedTuple):
    """A row of a cache, and the tokens that it holds."""

    tokens: list[int]
    cache: Any
    row: int


def longest_match(tokens: list[int], candidates: Iterable[Cached]) -> tuple[Cached | None, int]:
    """The first of those that begin with most of `tokens`, and with how many."""
    best, shared = None, 0
    for candidate in candidates:
        most = min(len(tokens), len(candidate.tokens))
        if most > shared and candidate.tokens[: shared + 1] == tokens[: shared + 1]:
            best, shared = candidate, next((i for i in range(shared, most) if candidate.tokens[i] != tokens[i]), most)
    return best, shared


class RecentSequences:
    """The last sequences that one model has finished, oldest first. The very last is kept whatever its size."""

    def __init__(self, limit: int = 64) -> None:
        self.limit = limit
        self.sequences: list[Cached] = []

    def add(self, new: Cached) -> None:
        kept = [*(old for old in self.sequences if old.tokens != new.tokens[: len(old.tokens)]), new][-self.limit :]
        size = sum(one.cache.both.nbytes for one in kept)
        while size > MAX_BYTES and len(kept) > 1:
            size -= kept.pop(0).cache.both.nbytes
        self.sequences = kept
