"""alpha x cross-entropy + (1 - alpha) x the distance from the teacher's distribution, on answer tokens."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xihe.batch import Batch
from xihe.distillation.teacher import Teacher
from xihe.distillation.two_sided import TwoSidedBatch
from xihe.interfaces import LanguageModel
from xihe.training.objective import Loss


def kl_divergence(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """KL(teacher || student) over rows of logits, summed. T^2 keeps its gradient's size as T grows (Hinton, 2015)."""
    log_p, log_q = (teacher / temperature).log_softmax(-1), (student / temperature).log_softmax(-1)
    return temperature**2 * F.kl_div(log_q, log_p, reduction="sum", log_target=True)


def sorted_distance(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """ULD (Boizard et al., 2024): the L1 distance between the two distributions, each sorted, summed over rows.

    The smaller vocabulary counts as padded with zeros, so all of the larger one's remaining mass is distance.
    """
    size = min(student.size(1), teacher.size(1))
    p, q = ((logits / temperature).softmax(-1).topk(size).values for logits in (teacher, student))
    larger = p if teacher.size(1) > size else q if student.size(1) > size else None
    return (p - q).abs().sum() + (0 if larger is None else (1 - larger.sum(-1)).sum())


@dataclass(frozen=True)
class Distillation:
    """KL on a Batch, which both models read; ULD on a TwoSidedBatch, where each reads its own tokens."""

    teacher: Teacher
    temperature: float
    alpha: float

    def __call__(self, model: LanguageModel, batch: Batch) -> Loss:
        logits, balance = model(batch.input_ids, batch.lengths, logits_at=batch.target_at)
        logits = logits.float()
        metrics = {"ce": F.cross_entropy(logits, batch.targets, reduction="sum")}
        name, distance, theirs = "kl", kl_divergence, batch
        if isinstance(batch, TwoSidedBatch):
            name, distance, theirs, logits = "uld", sorted_distance, batch.teacher, logits[batch.paired]
            metrics["paired"] = torch.tensor(len(logits), device=logits.device)
        chunks = zip(logits.split(self.teacher.chunk_size), self.teacher.logits(theirs), strict=True)
        metrics[name] = torch.stack([distance(ours, wanted, self.temperature) for ours, wanted in chunks]).sum()
        total = self.alpha * metrics["ce"] + (1 - self.alpha) * metrics[name]
        return Loss(total, len(batch.targets), None if balance is None else balance.sum(), metrics)
