"""For ULD: the same chats in the student's tokens and in a teacher's, matched by the bytes that the tokens cover."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import accumulate, pairwise
from os.path import commonprefix

import numpy as np
import torch
from torch import Tensor

from xihe.base.errors import UserError
from xihe.data.batch import Batch, Sample
from xihe.data.cache import TokenFile
from xihe.data.fields import NO_FIELDS, Fields
from xihe.data.tokenizer import Tokenizer
from xihe.dataset import Dataset

END = b"\xff"  # stands for an answer's stop token. No UTF-8 text has this byte


def align(first: Sequence[bytes], second: Sequence[bytes]) -> list[tuple[range, range]]:
    """The shortest groups of tokens, one from each side, that cover the same bytes.

    Bytes, because a token may hold part of a character. White space at the start is ignored, since templates and
    tokenizers add or trim it. The groups end where the texts part: one may be cut short, or normalised.
    """
    texts = [b"".join(tokens) for tokens in (first, second)]
    skipped = [0, 0] if texts[0][:1] == texts[1][:1] else [len(text) - len(text.lstrip()) for text in texts]
    shared = len(commonprefix([text[skip:] for text, skip in zip(texts, skipped, strict=True)]))  # noqa: RUF071
    # For each side: from the byte at which a token ends, to how many tokens lie before that byte.
    ours, theirs = (
        {end - skip: count for count, end in enumerate(accumulate(map(len, tokens)), 1)}
        for tokens, skip in zip((first, second), skipped, strict=True)
    )
    cuts = [(0, 0), *((ours[end], theirs[end]) for end in ours if end in theirs and 0 < end <= shared)]
    return [(range(a, next_a), range(b, next_b)) for (a, b), (next_a, next_b) in pairwise(cuts)]


@dataclass(frozen=True)
class AlignedBatch(Batch):
    teacher: Batch  # its targets are the paired positions alone
    paired: Tensor  # [teacher's targets] for each, the index of the student's target that follows the same text


def _spans(is_target: np.ndarray) -> list[list[int]]:
    """Where each answer starts and ends."""
    return np.flatnonzero(np.diff(is_target, prepend=False, append=False)).reshape(-1, 2).tolist()


def _answers(sample: Sample, tokenizer: Tokenizer) -> list[tuple[int, list[bytes]]]:
    """Where each answer starts, and the bytes of its tokens."""
    tokens, is_target = sample
    return [
        (start, [END if token in tokenizer.stop_ids else tokenizer.token_bytes[token] for token in tokens[start:end]])
        for start, end in _spans(is_target)
    ]


@dataclass(frozen=True, kw_only=True)
class AlignedDataset(Dataset):
    """The student's data set, which decides what is sampled, cut and held out, with the teacher's tokens beside it."""

    tokenizer: Tokenizer
    teacher_tokenizer: Tokenizer
    teacher_files: list[TokenFile]
    teacher_context: int

    @classmethod
    def of(
        cls,
        data: Dataset,
        tokenizer: Tokenizer,
        teacher_tokenizer: Tokenizer,
        context: int,
        skip_bad_rows: bool,
        named: Fields = NO_FIELDS,
    ) -> "AlignedDataset":
        files = [TokenFile(file.path, teacher_tokenizer, skip_bad_rows, named) for file in data.files]
        for ours, theirs in zip(data.files, files, strict=True):
            if len(ours.records) != len(theirs.records):
                raise UserError(f"{ours.path} has chats that only the teacher's template refuses. Take them out")
        own = {field.name: getattr(data, field.name) for field in fields(Dataset)}
        return cls(
            **own,
            tokenizer=tokenizer,
            teacher_tokenizer=teacher_tokenizer,
            teacher_files=files,
            teacher_context=context,
        )

    def _pair(self, index: int) -> tuple[Sample, list[int]]:
        """The teacher's sample, and which of the student's targets its targets go with."""
        file, record = self.record_of(index)
        records = self.files[file].record(record), self.teacher_files[file].record(record)
        tokens, is_target = (part[: self.teacher_context + 1] for part in records[1])
        ours, theirs = _answers(self[index], self.tokenizer), _answers((tokens, is_target), self.teacher_tokenizer)
        paired, positions, before = [], [], 0
        our_count, their_count = (len(_spans(is_target)) for _, is_target in records)
        if our_count != their_count:  # a template made some earlier answers context, so only the last is the same
            before = sum(len(answer) for _, answer in ours[: our_count - 1])
            ours, theirs = ours[our_count - 1 :], theirs[their_count - 1 :]
        for (_, our_tokens), (start, their_tokens) in zip(ours, theirs, strict=False):  # either may be cut short
            # At a group's first token, and only there, both models have read the same text.
            for our_group, their_group in align(our_tokens, their_tokens):
                paired.append(before + our_group.start)
                positions.append(start + their_group.start)
            before += len(our_tokens)
        size = max(positions, default=1) + 1
        return (tokens[:size], np.isin(np.arange(size), positions)), paired

    def batch(self, indices: Sequence[int]) -> AlignedBatch:
        samples, paired, before = [], [], 0
        for index in indices:
            sample, within = self._pair(index)
            samples.append(sample)
            paired += [before + target for target in within]
            before += self.num_targets([index])
        ours = [self[index] for index in indices]
        return AlignedBatch.pack(ours, teacher=Batch.pack(samples), paired=torch.tensor(paired, dtype=torch.long))
