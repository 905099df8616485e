"""What a stage minimises. Objectives return sums; the loop divides by the whole update's counts."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from xihe.batch import Batch
from xihe.interfaces import LanguageModel
from xihe.training.cross_entropy import token_losses


class Loss(NamedTuple):
    total: Tensor  # summed over the batch
    terms: int  # how many were summed
    balance: Tensor | None  # the MoE balance loss, summed over samples; never part of a reported loss
    metrics: Mapping[str, Tensor] = {}  # more sums, logged like the loss: divided by the terms


Objective = Callable[[Any, Any], Loss]  # of a model and a batch


def next_token_loss(model: LanguageModel, batch: Batch) -> Loss:
    losses, balance = token_losses(model, batch)
    return Loss(losses.sum(), len(batch.targets), None if balance is None else balance.sum())
