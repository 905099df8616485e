"""Every answer's log-probability under one model. DPO keeps these numbers instead of a second model."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from filelock import FileLock
from torch import Tensor

from xihe.batch import PairBatch
from xihe.console import log, progress_bar
from xihe.data.cache import cache_home, code_fingerprint
from xihe.files import fingerprint
from xihe.interfaces import LanguageModel
from xihe.preference.objective import Preference, answer_log_probs
from xihe.result import load_tensors, save_tensors
from xihe.training.plan import Plan
from xihe.training.ranks import Ranks
from xihe.weights import weights_fingerprint


class PairSamples(Protocol):
    @property
    def reference(self) -> Tensor: ...  # [2, pairs]

    def __len__(self) -> int: ...
    def batch(self, indices: Sequence[int]) -> PairBatch: ...
    def summary(self) -> dict[str, Any]: ...


@torch.no_grad()
def score(model: Any, pairs: PairSamples, batches: Sequence[Sequence[int]]) -> Tensor:
    """[2, pairs], and 0 for a pair that is in none of the batches."""
    device = next(model.parameters()).device
    scores = torch.zeros(2, len(pairs), device=device)
    for indices in progress_bar(iterable=batches, desc="scoring", unit=" batches"):
        scores[:, list(indices)] = answer_log_probs(model, pairs.batch(indices).to(device))[0]
    return scores


def set_reference(model: LanguageModel, train: PairSamples, validation: PairSamples, plan: Plan, ranks: Ranks) -> None:
    """Make `model`, as it is now, the reference.

    It is scored in the precision and the batches of the first epoch, so that the first margins are exactly zero.
    """
    device = next(model.parameters()).device
    steps = min(plan.steps, plan.steps_per_epoch)
    key = fingerprint(
        *(
            weights_fingerprint(model.state_dict()),
            vars(model.config),
            code_fingerprint(type(model), score, Preference),
        ),
        *(train.summary()["fingerprint"], validation.summary()["fingerprint"]),
        *(steps, plan.options.seed, plan.options.batch_size, plan.update_size, ranks.size),
        *(device.type, str(torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type))),
    )
    path = cache_home() / f"reference-{key}.pt"
    if all(ranks.gather(path.exists())):
        scores = load_tensors(path)
    else:
        log("Scoring the pairs with the reference model")
        size = plan.options.batch_size
        first_epoch = [batch for step in range(1, steps + 1) for batch in ranks.share(plan.window(step), size)]
        held_out = ranks.share(range(len(validation)), size)
        scores = {"train": score(model, train, first_epoch), "validation": score(model, validation, held_out)}
        scores = {name: torch.tensor(ranks.sum(part)) for name, part in scores.items()}
        if ranks.rank == 0:
            with FileLock(f"{path}.lock"):
                save_tensors(path, scores)
    train.reference.copy_(scores["train"])
    validation.reference.copy_(scores["validation"])
