"""A frozen teacher, whose logits come a few rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from xihe.batch import Batch
from xihe.tokenizer import AnyTokenizer

LOGITS_PER_CHUNK = 2**23  # 32 MB: 55 positions of a 150,000-token vocabulary


@dataclass(frozen=True)
class Teacher:
    name: str
    fingerprint: str
    tokenizer: AnyTokenizer
    context: int  # the most tokens that it can read
    states: Callable[[Batch], Tensor]  # [targets, hidden] the last hidden state at each target
    head: Callable[[Tensor], Tensor]  # from those to logits

    @property
    def chunk_size(self) -> int:
        return max(1, LOGITS_PER_CHUNK // self.tokenizer.vocab_size)

    @torch.no_grad()
    def logits(self, batch: Batch) -> Iterator[Tensor]:
        """[chunk_size, vocabulary] in fp32, target after target. Columns that only pad the head are left out."""
        for states in self.states(batch).split(self.chunk_size):
            yield self.head(states)[:, : self.tokenizer.vocab_size].float()
