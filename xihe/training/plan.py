"""What each update trains on, and at what rate: pure functions of the update's number.

So there is no sampler or scheduler state to save, and a resumed run cannot drift. Steps count from 1.
"""

import math

import numpy as np

from xihe.training.options import RunOptions

DECAY_SHARE = 0.6
COSINE_FLOOR = 0.1


class Plan:
    def __init__(self, samples: int, options: RunOptions, ranks: int) -> None:
        self.samples, self.options, self.ranks = samples, options, ranks
        self.update_size = options.batch_size * options.accumulation_steps * ranks
        self.steps_per_epoch = math.ceil(samples / self.update_size)
        self.batches_per_epoch = math.ceil(samples / (options.batch_size * ranks))
        self.steps = options.max_steps or options.epochs * self.steps_per_epoch
        self.epochs = self.steps / self.steps_per_epoch
        self._shuffled = (-1, np.empty(0, np.int64))

    def window(self, step: int) -> list[int]:
        """The samples of one update, over all ranks. An epoch's last window may be short."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        shuffled_epoch, order = self._shuffled
        if shuffled_epoch != epoch:
            order = np.random.default_rng([self.options.seed, epoch]).permutation(self.samples)
            self._shuffled = epoch, order
        return order[index * self.update_size : (index + 1) * self.update_size].tolist()

    def batches_done(self, step: int) -> int:
        epochs, updates = divmod(step, self.steps_per_epoch)
        return epochs * self.batches_per_epoch + updates * self.options.accumulation_steps

    def due(self, step: int, interval: int) -> bool:
        """Whether a multiple of `interval` batches fell within this update. The last update is always due."""
        return step == self.steps or self.batches_done(step) // interval > self.batches_done(step - 1) // interval

    def validation_due(self, step: int, validation_samples: int) -> bool:
        """Unless told how often: evenly, up to ten times, at no more than about a twentieth of the run's time."""
        if self.options.eval_interval:
            return self.due(step, self.options.eval_interval)
        affordable = int(
            self.samples * self.epochs * 3 / 20 / validation_samples
        )  # training costs three forward passes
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
