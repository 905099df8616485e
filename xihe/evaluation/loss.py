"""The mean loss over a data set, for validation and for eval_model.py."""

from collections import Counter
from typing import Any

import torch

from xihe.console import progress_bar
from xihe.interfaces import Samples
from xihe.training.objective import Objective
from xihe.training.ranks import Ranks

_ALONE = Ranks()


@torch.no_grad()
def measure(
    model: Any, data: Samples, objective: Objective, batch_size: int, ranks: Ranks = _ALONE
) -> dict[str, float]:
    """The loss and the objective's metrics. Every term weighs the same, whatever batch it is in.

    Dropout is off and the balance loss left out.
    """
    device, was_training = next(model.parameters()).device, model.training
    model.train(False)
    mine, real = ranks.in_step(range(len(data)), batch_size)
    sums: Counter[str] = Counter()
    for number, indices in enumerate(progress_bar(iterable=mine, desc="evaluating", unit=" batches")):
        total, terms, _, metrics = objective(model, data.batch(indices).to(device))
        if number < real:
            sums.update({name: value.item() for name, value in {"loss": total, **metrics}.items()} | {"terms": terms})
    model.train(was_training)
    everyone = ranks.gather(sums)
    terms = sum(part["terms"] for part in everyone)
    return {name: sum(part[name] for part in everyone) / terms for name in everyone[0] if name != "terms"}


def mean_loss(model: Any, data: Samples, objective: Objective, batch_size: int) -> float:
    return measure(model, data, objective, batch_size)["loss"]
