"""A run's plan: how many updates it makes, on which samples, and at what learning rate."""

import math

import numpy as np

from xihe.training.options import RunOptions
from xihe.training.parallel import Ranks

DECAY_SHARE = 0.6
COSINE_FLOOR = 0.1
TRAINING_COST = 3  # of a sample, in forward passes


class Plan:
    """Each update's samples, learning rate and seed, as pure functions of its step, which counts from 1.

    So there is no sampler, scheduler or generator state to save, and a resumed run cannot drift.
    """

    def __init__(self, samples: int, options: RunOptions, ranks: Ranks) -> None:
        self.samples, self.options, self.ranks = samples, options, ranks
        self.global_batch_size = options.batch_size * options.accumulation_steps * ranks.size
        self.steps_per_epoch = math.ceil(samples / self.global_batch_size)
        self.batches_per_epoch = math.ceil(samples / (options.batch_size * ranks.size))
        self.most_steps = options.max_steps or (options.epochs or 0) * self.steps_per_epoch  # 0: no flag says
        self.end_at(self.most_steps or self.steps_per_epoch)
        self._shuffled = (-1, np.empty(0, np.int64))

    @property
    def epochs(self) -> float:
        return self.steps / self.steps_per_epoch

    def end_at(self, step: int) -> None:
        """Make this update the last, with all that follows a last one."""
        self.planned = self.steps = step
        self.revised = (0, 0.0)  # after which step `steps` last changed, and the share of the schedule that was done

    def revise(self, step: int, steps: int) -> None:
        """After `step`, stretch or squeeze what is left of the schedule, so that it ends at `steps`."""
        self.revised, self.steps = (step, self.position(step) / self.steps), steps

    def position(self, step: int) -> float:
        """Where a step stands in the schedule. Unless the plan was revised, that is the step itself."""
        since, done = self.revised
        return self.steps - (self.steps - step) * (self.steps * (1 - done)) / (self.steps - since)

    def order(self, epoch: int) -> np.ndarray:
        shuffled_epoch, order = self._shuffled
        if shuffled_epoch != epoch:
            order = np.random.default_rng([self.options.seed, epoch]).permutation(self.samples)
            self._shuffled = epoch, order
        return order

    def samples_of(self, step: int) -> list[int]:
        """The samples of one update, over all ranks. An epoch's last update may be short."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        return self.order(epoch)[index * self.global_batch_size : (index + 1) * self.global_batch_size].tolist()

    def dropout_seed(self, step: int) -> int:
        return int(np.random.SeedSequence([self.options.seed, step, self.ranks.rank]).generate_state(1)[0])

    def batches_done(self, step: int) -> int:
        epochs, updates = divmod(step, self.steps_per_epoch)
        return epochs * self.batches_per_epoch + updates * self.options.accumulation_steps

    def is_due(self, step: int, interval: int) -> bool:
        """Whether a multiple of `interval` batches fell within this update. The last update is always due."""
        return step == self.steps or self.batches_done(step) // interval > self.batches_done(step - 1) // interval

    def validation_is_due(self, step: int, validation_samples: int) -> bool:
        return self.validations_after(step - 1, validation_samples) > self.validations_after(step, validation_samples)

    def validations_after(self, step: int, validation_samples: int) -> int:
        """Unless told how often: evenly, up to ten times, at no more than about a twentieth of the run's time."""
        if step == self.steps or not validation_samples:
            return 0
        if interval := self.options.eval_interval:
            return 1 + self.batches_done(self.steps - 1) // interval - self.batches_done(step) // interval
        affordable = int(self.samples * self.epochs * TRAINING_COST / 20 / validation_samples)
        times = min(max(affordable, 1), 10)
        return times - int(self.position(step) * times // self.steps)

    def learning_rate(self, step: int) -> float:
        position, peak_step = self.position(step), max(1, round(self.options.warmup_ratio * self.steps))
        after_peak = self.steps - peak_step
        if position <= peak_step:
            factor = position / peak_step
        elif self.options.schedule == "cosine":
            angle = math.pi * (position - peak_step) / after_peak
            factor = COSINE_FLOOR + (1 - COSINE_FLOOR) * (1 + math.cos(angle)) / 2
        else:  # reaches zero one step past the end, so that the last update still counts
            factor = min(1.0, (self.steps + 1 - position) / min(DECAY_SHARE * self.steps, after_peak + 1))
        return self.options.learning_rate * factor
