"""Where a run's updates come from: what each trains on, and at what learning rate."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, cycle, islice
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import nn

from xihe.data.batch import Batch
from xihe.dataset import Dataset, Pairs
from xihe.model import XiheForCausalLM
from xihe.training.objective import Objective, StepStats, evaluate
from xihe.training.options import RunOptions, TrainOptions
from xihe.training.parallel import Ranks

DataT = TypeVar("DataT", Dataset, Pairs)
DECAY_SHARE = 0.6
COSINE_FLOOR = 0.1
SEARCHED_UPDATES = 10_000  # for the largest, in a dry run


class Plan:
    """Each update's samples, learning rate and seed, as pure functions of its step, which counts from 1.

    So there is no sampler, scheduler or generator state to save, and a resumed run cannot drift.
    """

    def __init__(self, samples: int, options: RunOptions, ranks: Ranks) -> None:
        self.samples, self.options, self.ranks = samples, options, ranks
        self.global_batch_size = options.batch_size * options.accumulation_steps * ranks.size
        self.steps_per_epoch = math.ceil(samples / self.global_batch_size)
        self.batches_per_epoch = math.ceil(samples / (options.batch_size * ranks.size))
        self.steps = options.max_steps or options.epochs * self.steps_per_epoch
        self.epochs = self.steps / self.steps_per_epoch
        self._shuffled = (-1, np.empty(0, np.int64))

    def end_at(self, step: int) -> None:
        """Make this update the last, with all that follows a last one."""
        self.steps = step

    def samples_of(self, step: int) -> list[int]:
        """The samples of one update, over all ranks. An epoch's last update may be short."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        shuffled_epoch, order = self._shuffled
        if shuffled_epoch != epoch:
            order = np.random.default_rng([self.options.seed, epoch]).permutation(self.samples)
            self._shuffled = epoch, order
        return order[index * self.global_batch_size : (index + 1) * self.global_batch_size].tolist()

    def dropout_seed(self, step: int) -> int:
        return int(np.random.SeedSequence([self.options.seed, step, self.ranks.rank]).generate_state(1)[0])

    def batches_done(self, step: int) -> int:
        epochs, updates = divmod(step, self.steps_per_epoch)
        return epochs * self.batches_per_epoch + updates * self.options.accumulation_steps

    def is_due(self, step: int, interval: int) -> bool:
        """Whether a multiple of `interval` batches fell within this update. The last update is always due."""
        return step == self.steps or self.batches_done(step) // interval > self.batches_done(step - 1) // interval

    def validation_is_due(self, step: int, validation_samples: int) -> bool:
        """Unless told how often: evenly, up to ten times, at no more than about a twentieth of the run's time."""
        if self.options.eval_interval:
            return self.is_due(step, self.options.eval_interval)
        forward_passes = self.samples * self.epochs * 3  # training on a sample costs three
        affordable = int(forward_passes / 20 / validation_samples)
        times = min(max(affordable, 1), 10)
        return step * times // self.steps > (step - 1) * times // self.steps

    def learning_rate(self, step: int) -> float:
        peak_step = max(1, round(self.options.warmup_ratio * self.steps))
        after_peak = self.steps - peak_step
        if step <= peak_step:
            factor = step / peak_step
        elif self.options.schedule == "cosine":
            factor = COSINE_FLOOR + (1 - COSINE_FLOOR) * (1 + math.cos(math.pi * (step - peak_step) / after_peak)) / 2
        else:  # reaches zero one step past the end, so that the last update still counts
            factor = min(1.0, (self.steps + 1 - step) / min(DECAY_SHARE * self.steps, after_peak + 1))
        return self.options.learning_rate * factor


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

    def trial_updates(self, count: int) -> Iterator[Update]:
        """For a dry run."""
        return islice(self.updates(first_step=1), count)

    @property
    def total_tokens(self) -> float:
        return self.summary["train"]["tokens"] * self.plan.epochs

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
        samples = self.plan.samples_of(step)
        mine, num_real_batches = self.plan.ranks.padded_batches(samples, self.plan.options.batch_size)
        batches: list[Batch] = [self.train.batch(indices) for indices in mine]
        return Update(step, batches, num_real_batches, len(samples), self.train.num_targets(samples))

    def updates(self, first_step: int) -> Iterator[Update]:
        steps = range(first_step, self.plan.steps + 1)
        if not self.threads:
            yield from map(self.update, steps)
            return
        with ThreadPoolExecutor(self.threads) as pool:  # threads, unlike worker processes, cannot deadlock on a fork
            prefetched: deque[Future[Update]] = deque()
            for step in steps:
                prefetched.append(pool.submit(self.update, step))
                if len(prefetched) > self.threads:
                    yield prefetched.popleft().result()
            yield from (future.result() for future in prefetched)

    def trial_updates(self, count: int) -> Iterator[Update]:
        """After one that gives the optimizer its state come those with the most tokens and targets in a batch."""
        plan = self.plan
        samples: np.ndarray = self.train.samples

        def largest_batch(sizes: np.ndarray, step: int) -> int:
            batches = replace(plan.ranks, rank=0).batches(plan.samples_of(step), plan.options.batch_size)
            return max(sizes[list(batch)].sum() for batch in batches)  # the first rank's, so that all choose alike

        steps = range(1, min(plan.steps, SEARCHED_UPDATES) + 1)
        largest = [max(steps, key=partial(largest_batch, samples[name])) for name in ("length", "targets")]
        return map(self.update, islice(chain([1], largest, cycle(steps)), count))

    def validate(self, model: nn.Module, objective: Objective) -> dict[str, float]:
        return evaluate(model, self.validation, objective, self.plan.options.batch_size, self.plan.ranks)

    def hashes(self) -> np.ndarray:
        return self.train.hashes()
