"""The same chats in the student's tokens and in a teacher's, with the positions that correspond."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xihe.batch import Batch, Sample
from xihe.data.cache import TokenFile
from xihe.distillation.align import END, align
from xihe.errors import UserError
from xihe.tokenizer import AnyTokenizer


@dataclass(frozen=True)
class TwoSidedBatch(Batch):
    teacher: Batch  # its targets are the paired positions alone
    paired: Tensor  # [teacher's targets] for each, the index of the student's target that follows the same text


def _answers(sample: Sample, tokenizer: AnyTokenizer) -> list[tuple[int, list[bytes]]]:
    """Where each answer starts, and the bytes of its tokens."""
    tokens, is_target = sample
    edges = np.flatnonzero(np.diff(is_target, prepend=False, append=False)).reshape(-1, 2)
    return [
        (start, [END if token in tokenizer.stop_ids else tokenizer.token_bytes[token] for token in tokens[start:end]])
        for start, end in edges.tolist()
    ]


class TwoSided:
    """Wraps the student's data set, which decides what is sampled, cut and held out."""

    def __init__(
        self, data: Any, tokenizer: AnyTokenizer, teacher_tokenizer: AnyTokenizer, context: int, skip_bad_rows: bool
    ) -> None:
        self.data, self.context = data, context
        self.tokenizer, self.teacher_tokenizer = tokenizer, teacher_tokenizer
        self.files = [TokenFile(file.path, teacher_tokenizer, skip_bad_rows) for file in data.files]
        for ours, theirs in zip(data.files, self.files, strict=True):
            if len(ours.records) != len(theirs.records):
                raise UserError(f"{ours.path} has chats that only the teacher's template refuses. Take them out")

    def __len__(self) -> int:
        return len(self.data)

    def count(self, indices: Sequence[int]) -> int:
        return self.data.count(indices)

    def summary(self) -> dict[str, Any]:
        return self.data.summary()

    def hashes(self) -> np.ndarray:
        return self.data.hashes()

    def _pair(self, index: int) -> tuple[Sample, list[int]]:
        """The teacher's sample, and which of the student's targets its targets go with."""
        file, record = self.data.record_of(index)
        tokens, is_target = (part[: self.context + 1] for part in self.files[file].record(record))
        ours, theirs = _answers(self.data[index], self.tokenizer), _answers((tokens, is_target), self.teacher_tokenizer)
        paired, positions, before = [], [], 0
        for (_, our_tokens), (start, their_tokens) in zip(ours, theirs, strict=False):  # either may be cut short
            # At a group's first token, and only there, both models have read the same text.
            for our_group, their_group in align(our_tokens, their_tokens):
                paired.append(before + our_group.start)
                positions.append(start + their_group.start)
            before += len(our_tokens)
        size = max(positions, default=1) + 1
        return (tokens[:size], np.isin(np.arange(size), positions)), paired

    def batch(self, indices: Sequence[int]) -> TwoSidedBatch:
        samples, paired, before = [], [], 0
        for index in indices:
            sample, within = self._pair(index)
            samples.append(sample)
            paired += [before + target for target in within]
            before += self.data.count([index])
        ours = [self.data[index] for index in indices]
        return TwoSidedBatch.pack(ours, teacher=Batch.pack(samples), paired=torch.tensor(paired, dtype=torch.long))
