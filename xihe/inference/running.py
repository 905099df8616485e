"""A batch that replies join and leave while it is being decoded."""

from collections.abc import Collection
from typing import Any

import torch

from xihe.inference.generate import Row, add_tokens
from xihe.interfaces import Decoder


class RunningBatch:
    """`rows[i]` lives in row i of the cache. They stay together at its front, so a pass pays for them alone."""

    def __init__(self, model: Decoder, stop_ids: Collection[int]) -> None:
        self.model, self.stop_ids = model, stop_ids
        self.rows: list[Row] = []
        self._cache: Any = None
        self._height = self._capacity = 0

    def join(self, row: Row) -> None:
        """Read its prompt and make its first token. In a shared pass, every row would be padded to that prompt."""
        self.rows.append(row)
        self._advance(len(self.rows) - 1)

    def step(self) -> None:
        """One token more for every row. Finished rows must have left."""
        self._advance(0)

    @torch.inference_mode()
    def leave(self, row: Row) -> None:
        place, last = self.rows.index(row), len(self.rows) - 1
        self.rows[place] = self.rows[last]
        del self.rows[last]
        if not self.rows:
            self._cache, self._height, self._capacity = None, 0, 0
        elif last < self._height:  # a row whose joining failed may have got no place
            self._cache.take_row(place, self._cache, last)  # the last row fills the gap, and its own is free

    @torch.inference_mode()
    def _advance(self, first: int) -> None:
        self._make_room()
        rows = [*[None] * first, *self.rows[first:], *[None] * (self._height - len(self.rows))]
        add_tokens(self.model, self._cache, rows, self.stop_ids)

    def _make_room(self) -> None:
        """Most answers end long before their limit, so the cache starts small and doubles when it is full."""
        longest = max(len(row.reply.prompt) + len(row.reply.tokens) for row in self.rows)
        if len(self.rows) <= self._height and longest <= self._capacity:
            return
        height = 1 << (len(self.rows) - 1).bit_length()
        capacity = min(
            2 * longest, max(len(row.reply.prompt) + row.sampler.decoding.max_new_tokens for row in self.rows)
        )
        cache = self.model.new_cache(height, capacity)
        for place in range(min(len(self.rows), self._height)):
            cache.take_row(place, self._cache, place)
        self._cache, self._height, self._capacity = cache, height, capacity
