"""What a stage minimises. Objectives return sums; the loop divides by the whole update's counts."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from xihe.interfaces import Batch, LanguageModel


class Loss(NamedTuple):
    total: Tensor  # summed over the batch
    terms: int  # how many were summed
    balance: Tensor | None  # the MoE balance loss, summed over samples; never part of a reported loss


Objective = Callable[[LanguageModel, Batch], Loss]


def next_token_loss(model: LanguageModel, batch: Batch) -> Loss:
    logits, balance = model(batch.input_ids, batch.lengths, logits_at=batch.target_at)
    total = F.cross_entropy(logits.float(), batch.targets, reduction="sum")
    return Loss(total, len(batch.targets), None if balance is None else balance.sum())
