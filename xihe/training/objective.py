"""What a stage minimises, and the metrics beside it. All are sums with their counts, so batches and ranks add up."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xihe.base.console import progress_bar
from xihe.base.devices import device_of
from xihe.data.batch import Batch
from xihe.dataset import Dataset, Pairs
from xihe.model import XiheForCausalLM, row_multiple
from xihe.training.parallel import ALONE, Ranks


class Metric(NamedTuple):
    """What is logged is total / n."""

    total: Tensor | float
    n: float


class Loss(NamedTuple):
    total: Tensor  # summed over the batch's targets
    num_targets: int
    balance: Tensor | None  # [samples] the MoE balance loss; never part of a reported loss
    metrics: Mapping[str, Metric] = {}


Objective = Callable[[Any, Any], Loss]  # of a model and a batch; each objective names the kinds that it takes


def next_token_loss(model: nn.Module, batch: Batch) -> Loss:
    losses, balance = token_losses(model, batch)
    return Loss(losses.sum(), len(batch.targets), balance)


def token_losses(model: nn.Module, batch: Batch, temperature: float = 1.0) -> tuple[Tensor, Tensor | None]:
    """Each target's cross-entropy in fp32, and each sample's MoE balance loss."""
    if not isinstance(model, XiheForCausalLM):  # a transformers model may do more to its logits than apply the head
        logits, balance = model(batch.input_ids, batch.lengths, logits_at=batch.target_at)
        return F.cross_entropy(logits.float() / temperature, batch.targets, reduction="none"), balance
    at, targets = batch.target_at, batch.targets
    if padding := -len(at) % row_multiple(at.device.type):
        at, targets = F.pad(at, (0, padding)), F.pad(targets, (0, padding))
    hidden, balance = model.hidden_states(batch.input_ids, batch.lengths, at=at)
    if temperature != 1:  # the head is linear, so this divides the logits
        hidden = hidden / temperature
    losses = _ChunkedCrossEntropy.apply(hidden, model.head_weight, targets, torch.is_grad_enabled())
    return losses[: len(batch.targets)], balance


# Logits at a time. On a CPU a chunk should stay in the cache; a GPU wants few, large kernels.
_CHUNK = {"cpu": 2**21}
_LARGE_CHUNK = 2**27
_MIN_ROWS = 256  # in a matmul, since each reads the whole head, and a large vocabulary makes that slow


class _ChunkedCrossEntropy(torch.autograd.Function):
    """The head and the cross-entropy together, a few rows at a time, so that all the logits are never held in fp32.

    For a small model, [targets, vocabulary] is by far the largest array of a step, and autograd would keep five.
    This keeps one for the backward pass: the gradient of the logits, which is softmax - onehot.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, needs_grad: bool) -> Tensor:
        cached_rows = max(1, _CHUNK.get(hidden.device.type, _LARGE_CHUNK) // len(weight))
        rows = max(cached_rows, _MIN_ROWS)
        weight, losses, grad_logits = weight.to(hidden.dtype), [], []
        for chunk, chunk_targets in zip(hidden.split(rows), targets[:, None].split(rows), strict=True):
            chunk_logits = chunk @ weight.T
            for logits, target in zip(chunk_logits.split(cached_rows), chunk_targets.split(cached_rows), strict=True):
                log_probs = logits.log_softmax(dim=1, dtype=torch.float32).gather(1, target)
                losses.append(-log_probs[:, 0])
                if needs_grad:  # p - 1 is taken in fp32, since for a confident prediction it would round to zero
                    probs = torch.softmax(logits, 1, logits.dtype, out=logits if logits.is_cpu else None)
                    logits.copy_(probs).scatter_(1, target, log_probs.expm1().to(logits.dtype))
            if needs_grad:
                grad_logits.append(chunk_logits)  # overwritten above
        ctx.save_for_backward(hidden, weight, *grad_logits)
        ctx.rows = rows
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, *grad_logits = ctx.saved_tensors
        scale = grads[0][:, None]  # applied to the narrow side of each matmul
        grad_hidden = torch.cat([grad @ weight for grad in grad_logits]) * scale
        if not ctx.needs_input_grad[1]:
            return grad_hidden, None, None, None
        chunks = (hidden * scale).to(hidden.dtype).split(ctx.rows)
        parts = (grad.T @ chunk for grad, chunk in zip(grad_logits, chunks, strict=True))
        grad_weight = next(parts).float()
        for part in parts:
            grad_weight += part
        return grad_hidden, grad_weight, None, None


@dataclass(frozen=True)
class StepStats:
    """Sums over a batch, an update, or the updates since the last log line."""

    metrics: dict[str, Metric] = field(default_factory=dict)
    tokens: int = 0
    seconds: float = 0.0

    @classmethod
    def of_batch(cls, batch: Batch, loss: Loss, is_real: bool) -> "StepStats":
        """A dummy batch has the same metrics as a real one, all zero."""
        metrics = {"loss": Metric(loss.total, loss.num_targets), **loss.metrics}
        if loss.balance is not None:
            metrics["balance"] = Metric(loss.balance.sum(), len(loss.balance))
        with torch.no_grad():
            metrics = {name: Metric(total * is_real, n * is_real) for name, (total, n) in metrics.items()}
        return cls(metrics, len(batch.input_ids) * is_real)

    def __add__(self, other: "StepStats") -> "StepStats":
        metrics = dict(self.metrics)
        for name, (total, n) in other.metrics.items():
            before = metrics.get(name, Metric(0.0, 0))
            metrics[name] = Metric(before.total + total, before.n + n)
        return StepStats(metrics, self.tokens + other.tokens, self.seconds + other.seconds)

    def fetch(self, ranks: Ranks, device: torch.device, *scalars: Tensor) -> tuple["StepStats", list[float]]:
        """The sums over all ranks, and any further `scalars`, as floats. The host waits for the device only once."""
        values = [self.tokens, *(value for metric in self.metrics.values() for value in metric)]
        mine = torch.stack(
            [x.to(device).float() if isinstance(x, Tensor) else torch.full((), float(x), device=device) for x in values]
        )
        tokens, *sums = torch.cat([ranks.sum(mine), *(scalar.float().view(1) for scalar in scalars)]).tolist()
        metrics = dict(zip(self.metrics, map(Metric, sums[::2], sums[1::2]), strict=False))
        return StepStats(metrics, round(tokens)), sums[2 * len(metrics) :]

    def means(self) -> dict[str, float]:
        return {name: float(total) / n for name, (total, n) in self.metrics.items() if n}


def evaluate(
    model: nn.Module, data: Dataset | Pairs, objective: Objective, batch_size: int, ranks: Ranks = ALONE
) -> dict[str, float]:
    mine, num_real_batches = ranks.padded_batches(range(len(data)), batch_size)
    batches = map(data.batch, progress_bar(iterable=mine, desc="evaluating", unit=" batches"))
    return mean_metrics(model, objective, batches, num_real_batches, ranks)


@torch.no_grad()
def mean_metrics(
    model: nn.Module, objective: Objective, batches: Iterable[Batch], num_real_batches: int, ranks: Ranks
) -> dict[str, float]:
    """The mean loss and metrics over all ranks' batches, with dropout off and without the balance loss."""
    device, was_training, stats = device_of(model), model.training, StepStats()
    model.eval()
    for index, batch in enumerate(batches):
        loss = objective(model, batch.to(device))._replace(balance=None)
        stats += StepStats.of_batch(batch, loss, index < num_real_batches).fetch(ALONE, device)[0]  # in float64
    model.train(was_training)
    return sum(ranks.gather(stats), StepStats()).means()
