"""The mean loss over a data set, for validation and for eval_model.py."""

import torch

from xihe.console import progress_bar
from xihe.interfaces import LanguageModel, Samples
from xihe.training.objective import Objective
from xihe.training.ranks import Ranks

_ALONE = Ranks()


@torch.no_grad()
def mean_loss(
    model: LanguageModel, data: Samples, objective: Objective, batch_size: int, ranks: Ranks = _ALONE
) -> float:
    """Every target weighs the same, whatever batch it is in. Dropout is off and the balance loss left out."""
    device, was_training = next(model.parameters()).device, model.training
    model.train(False)
    mine = range(ranks.rank, len(data), ranks.size)
    total, count = 0.0, 0
    for start in progress_bar(iterable=range(0, len(mine), batch_size), desc="evaluating", unit=" batches"):
        loss = objective(model, data.batch(mine[start : start + batch_size]).to(device))
        total, count = total + loss.total.item(), count + loss.terms
    model.train(was_training)
    exact = torch.float32 if device.type == "mps" else torch.float64
    total, targets = ranks.sum(torch.tensor([total, count], dtype=exact, device=device))
    return total / targets
