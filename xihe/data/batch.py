"""Samples packed end to end, not padded to one length."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

Sample = tuple[np.ndarray, np.ndarray]  # n + 1 tokens, and which of them are targets
ItemT = TypeVar("ItemT")


def in_batches(items: Sequence[ItemT], size: int) -> list[Sequence[ItemT]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


@dataclass(frozen=True)
class Batch:
    input_ids: Tensor  # [tokens]
    lengths: list[int]  # of each sample
    target_at: Tensor  # [targets] the positions whose next token is supervised
    targets: Tensor  # [targets] those next tokens

    @classmethod
    def pack(cls, samples: Sequence[Sample], **more: Any) -> Self:
        """The model reads a sample's first n tokens and predicts its last n. That one shift happens here alone."""
        inputs = np.concatenate([tokens[:-1] for tokens, _ in samples])
        following = np.concatenate([tokens[1:] for tokens, _ in samples])
        target_at = np.flatnonzero(np.concatenate([is_target[1:] for _, is_target in samples]))
        lengths = [len(tokens) - 1 for tokens, _ in samples]
        return cls(torch.tensor(inputs), lengths, torch.tensor(target_at), torch.tensor(following[target_at]), **more)

    def to(self, device: torch.device) -> Self:
        """From pinned memory, the copy to a CUDA device joins its queue, and the host does not wait."""

        def move(part: Tensor | Batch) -> Tensor | Batch:
            if isinstance(part, Tensor) and part.is_cpu and device.type == "cuda":
                return part.pin_memory().to(device, non_blocking=True)
            return part.to(device)

        moved: Any = {name: move(part) for name, part in vars(self).items() if isinstance(part, Tensor | Batch)}
        return replace(self, **moved)


@dataclass(frozen=True)
class PairBatch(Batch):
    """The B chosen chats, then the B rejected ones, so that both go through one forward pass."""

    answer_lengths: list[int]  # [2B] targets in each
    reference: Tensor  # [2, B] the log-probability of each answer under the reference model
