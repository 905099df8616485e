"""Where a run's updates come from, and what each trains on."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, count, cycle, takewhile
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import nn

from xihe.data.batch import Batch
from xihe.dataset import Dataset, Pairs
from xihe.model import XiheForCausalLM
from xihe.training.objective import Objective, StepStats, evaluate
from xihe.training.options import RunOptions, TrainOptions
from xihe.training.parallel import Ranks
from xihe.training.plan import TRAINING_COST, Plan

DataT = TypeVar("DataT", Dataset, Pairs)
SEARCHED_UPDATES = 10_000  # for the largest, in a dry run


class Update(NamedTuple):
    """What one optimizer step trains on."""

    step: int
    batches: list[Batch]  # this rank's
    num_real_batches: int  # the rest are dummies, which keep this rank in step with the others
    num_samples: int  # over all ranks
    num_targets: int  # over all ranks: what the summed loss is divided by
    stats: StepStats = StepStats()  # of making it, over all ranks: the rewards of rollouts, and their time


class UpdateSource(ABC):
    """`fit` asks for each update only after the step before it, so a source may make them with the model."""

    plan: Plan
    summary: dict[str, dict[str, Any]]  # of "train" and "validation": kind, samples, tokens, fingerprint, and any more
    # As shares of the time that training on a sample takes:
    forward_share = 1 / TRAINING_COST  # validating on it
    preparation_share = 0.0  # what `prepare` does for it

    @cached_property
    def state(self) -> dict[str, Any]:
        """What a source has to remember across an interrupt. It is saved with the run."""
        return {}

    def prepare(self, model: XiheForCausalLM) -> None:  # noqa: B027
        """Runs first, on the device and under autocast, while the model still has its starting weights."""

    @abstractmethod
    def updates(self, first_step: int) -> Iterator[Update]: ...

    @abstractmethod
    def validate(self, model: nn.Module, objective: Objective) -> dict[str, float]:
        """The mean of each metric on the validation samples."""

    @abstractmethod
    def hashes(self) -> np.ndarray:
        """Hashes of the training rows, by which eval_model.py tells whether a test row was trained on."""

    @abstractmethod
    def trial_updates(self, with_largest: bool) -> Iterator[Update]:
        """Any number of updates like the run's, for timing. Making them leaves no trace."""

    @property
    def total_tokens(self) -> float:
        return self.summary["train"]["tokens"] * self.plan.planned / self.plan.steps_per_epoch

    def resume_settings(self) -> dict[str, Any]:
        """The flags and data that a resumed run must have unchanged."""
        return self.plan.options.resume_settings() | {
            "samples per update": self.plan.global_batch_size,
            "training data": self.summary["train"]["fingerprint"],
            "validation data": self.summary["validation"]["fingerprint"],
        }


class DatasetUpdates(UpdateSource, Generic[DataT]):
    """Shuffled passes over a data set."""

    def __init__(self, train: DataT, validation: DataT, options: RunOptions) -> None:
        self.train: DataT = train
        self.validation: DataT = validation
        self.plan = Plan(len(train), options, Ranks.from_environment())
        self.summary = {"train": train.summary(), "validation": validation.summary()}
        self.threads = options.num_workers if isinstance(options, TrainOptions) else 0

    def update(self, step: int) -> Update:
        return self.whole_update(step)

    def whole_steps(self) -> range:
        """The steps whose samples are not cut into pieces."""
        return range(1, self.plan.steps + 1)

    def whole_update(self, step: int) -> Update:
        return self.update_of(step, self.train, self.plan.samples_of(step), self.plan.options.batch_size)

    def update_of(self, step: int, data: DataT, samples: list[int], batch_size: int) -> Update:
        mine, num_real_batches = self.plan.ranks.padded_batches(samples, batch_size)
        batches: list[Batch] = [data.batch(indices) for indices in mine]
        return Update(step, batches, num_real_batches, len(samples), data.num_targets(samples))

    def updates(self, first_step: int) -> Iterator[Update]:
        steps = takewhile(lambda step: step <= self.plan.steps, count(first_step))  # which --minutes may change
        if not self.threads:
            yield from map(self.update, steps)
            return
        with ThreadPoolExecutor(self.threads) as pool:  # threads, unlike worker processes, cannot deadlock on a fork
            prefetched = deque(pool.submit(self.update, first_step + ahead) for ahead in range(self.threads))
            for step in steps:
                prefetched.append(pool.submit(self.update, step + self.threads))
                yield prefetched.popleft().result()

    def trial_updates(self, with_largest: bool) -> Iterator[Update]:
        """After one that gives the optimizer its state may come those with the most tokens and targets in a batch."""
        plan = self.plan
        samples: np.ndarray = self.train.samples

        def largest_batch(sizes: np.ndarray, step: int) -> int:
            batches = replace(plan.ranks, rank=0).batches(plan.samples_of(step), plan.options.batch_size)
            return max(sizes[list(batch)].sum() for batch in batches)  # the first rank's, so that all choose alike

        steps = range(1, min(plan.steps, SEARCHED_UPDATES) + 1)
        sizes = [samples["length"], samples["targets"]] if with_largest else []
        largest: list[int] = [max(steps, key=partial(largest_batch, size)) for size in sizes]
        shuffled = cycle(np.random.default_rng(0).permutation(steps).tolist())
        return chain(map(self.whole_update, [1, *largest]), map(self.update, shuffled))

    def validate(self, model: nn.Module, objective: Objective) -> dict[str, float]:
        return evaluate(model, self.validation, objective, self.plan.options.batch_size, self.plan.ranks)

    def hashes(self) -> np.ndarray:
        return self.train.hashes()
