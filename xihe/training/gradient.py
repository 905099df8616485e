"""One update's gradient, which does not depend on how its samples are split over batches and ranks."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from xihe.batch import Batch
from xihe.devices import autocast
from xihe.interfaces import LanguageModel, Samples
from xihe.training.objective import Loss, Objective
from xihe.training.plan import Plan
from xihe.training.ranks import Ranks
from xihe.training.sharding import is_sliced


class Update(NamedTuple):
    step: int
    batches: list[Batch]  # this rank's
    real: int  # how many of them count; the rest are stand-ins
    samples: int  # over all ranks
    terms: int  # over all ranks: what the summed loss is divided by


def updates(data: Samples, plan: Plan, rank: int, first: int, threads: int = 0) -> Iterator[Update]:
    """The updates from step `first` on. Threads, unlike worker processes, cannot deadlock on a fork."""

    def prepare(step: int) -> Update:
        window = plan.window(step)
        mine, real = Ranks(rank, plan.ranks).in_step(window, plan.options.batch_size)
        return Update(step, [data.batch(indices) for indices in mine], real, len(window), data.count(window))

    steps = range(first, plan.steps + 1)
    if not threads:
        yield from map(prepare, steps)
        return
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[Update]] = deque()
        for step in steps:
            ahead.append(pool.submit(prepare, step))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


class _ModelWithLoss(nn.Module):
    """DDP follows one forward call. This makes that call the objective, however it uses the model."""

    def __init__(self, model: LanguageModel, objective: Objective, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.objective, self.dtype = model, objective, dtype

    def forward(self, batch: Batch) -> Loss:
        with autocast(batch.input_ids.device, self.dtype):
            return self.objective(self.model, batch)


class Accumulator:
    def __init__(
        self, model: LanguageModel, objective: Objective, dtype: torch.dtype, ranks: Ranks, balance_weight: float
    ) -> None:
        self.device = next(model.parameters()).device
        self.ranks, self.balance_weight = ranks, balance_weight
        self.loss: nn.Module = _ModelWithLoss(model, objective, dtype)
        if ranks.size > 1 and not is_sliced(next(model.parameters())):  # FSDP syncs by itself, after each batch
            self.loss = DistributedDataParallel(self.loss)

    def accumulate(
        self, update: Update, backward: Callable[[Tensor], None], give_up: Callable[[], bool] = lambda: False
    ) -> dict[str, Tensor] | None:
        """Leave the gradient in the weights. Returns this rank's sums: loss, tokens, balance and any metrics.

        A lone process asks `give_up` between batches, and returns None if so. Ranks must finish together.
        """
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.device))
        for number, batch in enumerate(update.batches):
            counts = number < update.real
            if self.ranks.size == 1 and give_up():
                return None
            hold_sync = isinstance(self.loss, DistributedDataParallel) and batch is not update.batches[-1]
            with self.loss.no_sync() if hold_sync else nullcontext():  # type: ignore[operator]
                total, _, balance, metrics = self.loss(batch.to(self.device))
                share = total / update.terms
                if balance is not None:
                    share = share + self.balance_weight * balance / update.samples
                    sums["balance"] += balance.detach() * counts
                backward(share * (counts * self.ranks.size))  # the sync averages over ranks; we want the sum
            for name, value in {"loss": total, **metrics}.items():
                sums[name] += value.detach() * counts
            sums["tokens"] += len(batch.input_ids) * counts
        return dict(sums)
