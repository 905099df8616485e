"""Cutting a stream of chats into batches."""

from itertools import pairwise

import numpy as np

from gpt_from_scratch.corpus import Split
from gpt_from_scratch.model import Batch
from gpt_from_scratch.tokenizer import BOS


class Windows:
    """The spans of `seq_len` tokens that contain at least one target.

    One starts at each chat, as a prompt does, and at every `seq_len` tokens within a longer chat.
    """

    def __init__(self, split: Split, seq_len: int) -> None:
        self.split, self.seq_len = split, seq_len
        bounds = [*np.flatnonzero(split.tokens == BOS).tolist(), len(split.tokens)]
        starts = np.array([at for first, stop in pairwise(bounds) for at in range(first, stop - 1, seq_len)], int)
        targets = np.array([np.count_nonzero(split.mask[start + 1 : start + 1 + seq_len]) for start in starts], int)
        self.starts = starts[targets > 0]
        self.mask_fracs = targets[targets > 0] / seq_len  # the share of each window that is supervised

    def batch(self, starts: np.ndarray) -> Batch:
        """[B] -> [B, T]. Past the end of the stream its last token repeats, unsupervised."""
        columns = np.arange(self.seq_len)
        indices = starts[:, None] + columns
        tokens, targets = (self.split.tokens.take(at, mode="clip").astype(int) for at in (indices, indices + 1))
        supervised = (self.split.mask.take(indices + 1, mode="clip") > 0) & (indices + 1 < len(self.split.tokens))
        chat_start = np.maximum.accumulate(np.where(tokens == BOS, columns, 0), axis=1)
        return Batch(tokens, columns - chat_start, targets, supervised)

    def batches(self, starts: np.ndarray, batch_size: int) -> list[Batch]:
        return [self.batch(starts[at : at + batch_size]) for at in range(0, len(starts), batch_size)]
