"""DPO (Rafailov et al., 2023): raise the chosen answer's probability against the rejected one's, both measured
from where the reference model has them.

    reward = beta (log p(answer) - log p_reference(answer))        loss = -log sigmoid(chosen - rejected reward)
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xihe.batch import PairBatch
from xihe.cli import Flags, option
from xihe.interfaces import LanguageModel
from xihe.training.cross_entropy import token_losses
from xihe.training.objective import Loss

PAIR_LENGTH = 1024  # the default --max_seq_len for pairs, since real ones are long


def answer_log_probs(model: LanguageModel, batch: PairBatch) -> tuple[Tensor, Tensor | None]:
    """[2, B] each answer's log-probability, summed over its tokens; and the MoE balance loss of the B pairs."""
    losses, balance = token_losses(model, batch)
    sums = -torch.stack([answer.sum() for answer in losses.split(batch.answer_lengths)])
    return sums.view(2, -1), None if balance is None else balance.sum() / 2


def wins(margins: Tensor) -> Tensor:
    """How many pairs are ranked rightly. A tie counts half, so an untrained model scores 50%."""
    return (margins.sign() + 1).sum() / 2


@dataclass(kw_only=True)
class Preference(Flags):
    beta: float = option(0.1, "higher keeps the model closer to where it started", above=0)
    length_normalize: bool = option(False, "score an answer by its mean log-probability, not the sum")

    def loss(self, model: LanguageModel, batch: PairBatch) -> Loss:
        log_probs, balance = answer_log_probs(model, batch)
        lengths = log_probs.new_tensor(batch.answer_lengths).view(2, -1)
        chosen, rejected = self.beta * (log_probs - batch.reference) / (lengths if self.length_normalize else 1)
        margins = chosen - rejected
        metrics = {"accuracy": wins(margins), "margin": margins.sum(), "chosen_reward": chosen.sum()}
        metrics |= {"chosen_length": lengths[0].sum(), "rejected_length": lengths[1].sum()}
        return Loss(-F.logsigmoid(margins).sum(), len(margins), balance, metrics)
