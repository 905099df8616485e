"""DPO (Rafailov et al., 2023): raise the chosen answer's probability against the rejected one's, both measured
from where the reference model has them.

    reward = beta (log p(answer) - log p_reference(answer))        loss = -log sigmoid(chosen - rejected reward)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor, nn

from xihe.base.console import log, progress_bar
from xihe.base.devices import device_of
from xihe.base.files import fingerprint
from xihe.base.flags import Flags, option
from xihe.data.batch import PairBatch
from xihe.data.cache import cache_home, code_fingerprint
from xihe.dataset import Pairs
from xihe.model import XiheForCausalLM, to_device
from xihe.store.weights import is_intact, load_tensors, save_tensors, weights_fingerprint
from xihe.training.objective import Loss, Metric, token_losses
from xihe.training.updates import DatasetUpdates

PAIR_LENGTH = 1024  # the default --max_seq_len for pairs, since real ones are long
SPARE = 1.25  # times the planned updates, for which pairs are scored: --minutes may lengthen the run


def answer_log_probs(model: nn.Module, batch: PairBatch) -> tuple[Tensor, Tensor | None]:
    """[2, B] each answer's log-probability, summed over its tokens; and each pair's MoE balance loss."""
    losses, balance = token_losses(model, batch)
    sums = -torch.stack([answer.sum() for answer in losses.split(batch.answer_lengths)])
    return sums.view(2, -1), None if balance is None else balance.view(2, -1).mean(dim=0)


def num_correct(margins: Tensor) -> Tensor:
    """How many pairs are ranked rightly. A tie counts half, so an untrained model scores 50%."""
    return (margins.sign() + 1).sum() / 2


@dataclass(kw_only=True)
class DPO(Flags):
    beta: float = option(0.1, "higher keeps the model closer to where it started", above=0)
    length_normalize: bool = option(False, "score an answer by its mean log-probability, not the sum")

    def loss(self, model: nn.Module, batch: PairBatch) -> Loss:
        log_probs, balance = answer_log_probs(model, batch)
        lengths = to_device(torch.tensor(batch.answer_lengths).float(), log_probs.device).view(2, -1)
        chosen, rejected = self.beta * (log_probs - batch.reference) / (lengths if self.length_normalize else 1)
        margins = chosen - rejected
        sums = {"accuracy": num_correct(margins), "margin": margins.sum(), "chosen_reward": chosen.sum()}
        sums |= {"chosen_length": lengths[0].sum(), "rejected_length": lengths[1].sum()}
        metrics = {name: Metric(total, len(margins)) for name, total in sums.items()}
        return Loss(-F.logsigmoid(margins).sum(), len(margins), balance, metrics)


@torch.no_grad()
def pair_log_probs(model: nn.Module, pairs: Pairs, batches: Sequence[Sequence[int]]) -> Tensor:
    """[2, pairs] each answer's log-probability, and 0 for a pair that is in none of the batches."""
    device = device_of(model)
    scores = torch.zeros(2, len(pairs), device=device)
    for indices in progress_bar(iterable=batches, desc="scoring", unit=" batches"):
        scores[:, list(indices)] = answer_log_probs(model, pairs.batch(indices).to(device))[0]
    return scores


class PairUpdates(DatasetUpdates[Pairs]):
    """The reference is the model as it starts. Its log-probabilities are kept, instead of a second model."""

    preparation_share = DatasetUpdates.forward_share

    def prepare(self, model: XiheForCausalLM) -> None:
        """Score in the precision and the batches of the first epoch, so that the first margins are exactly zero."""
        plan, ranks, device = self.plan, self.plan.ranks, device_of(model)
        steps = min(plan.most_steps or plan.steps_per_epoch, plan.steps_per_epoch, math.ceil(SPARE * plan.planned))
        if steps < plan.steps_per_epoch:
            plan.most_steps = steps
        size = plan.options.batch_size
        key = fingerprint(
            *(weights_fingerprint(model.state_dict()), vars(model.config), code_fingerprint(type(model), Loss, DPO)),
            *(part["fingerprint"] for part in self.summary.values()),
            *(steps, plan.options.seed, size, plan.global_batch_size, ranks.size),
            *(device.type, str(torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type))),
        )
        path = cache_home() / f"reference-{key}.pt"
        if all(ranks.gather(is_intact(path))):
            scores = load_tensors(path)
        else:
            log("Scoring the pairs with the reference model")
            first_epoch = [
                batch for step in range(1, steps + 1) for batch in ranks.batches(plan.samples_of(step), size)
            ]
            scores = {
                "train": pair_log_probs(model, self.train, first_epoch),
                "validation": pair_log_probs(model, self.validation, ranks.batches(range(len(self.validation)), size)),
            }
            scores = {name: ranks.sum(part).cpu() for name, part in scores.items()}
            if ranks.rank == 0:
                with FileLock(f"{path}.lock"):
                    save_tensors(path, scores)
        self.train.reference.copy_(scores["train"])
        self.validation.reference.copy_(scores["validation"])
