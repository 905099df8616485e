"""Telling a run that blew up from one that is only noisy, by its losses in nats a token. It needs no torch."""

from collections import deque
from statistics import median_high

RANDOM_LOSS = 10.0  # about that of guessing among a vocabulary's tokens
RISE = 2.0  # the right tokens have become seven times less likely
PATIENCE = 21  # updates, most of which must be too high before a run is stopped midway. Shorter spikes often heal


class Diverged(Exception):
    """The message says how the loss moved."""


class Divergence:
    """One batch can be far harder than the first, and validation loss rises in a healthy run that overfits.

    So either loss counts alone only at twice that of guessing. A smaller rise must show in both.
    """

    def __init__(self, start: float = RANDOM_LOSS) -> None:
        """`start` is the starting weights' validation loss. The first update's loss takes its place if higher."""
        self.start, self.first, self.validation = start, 0.0, 0.0
        self.recent: deque[float] = deque(maxlen=PATIENCE)

    def add(self, loss: float) -> None:
        if not self.recent:
            self.start, self.first = max(self.start, loss), loss
        self.recent.append(loss)

    def _median(self, updates: int) -> float:
        return median_high(list(self.recent)[-updates:])

    def is_high(self, updates: int = 1) -> bool:
        """Over most of the last `updates`. While the last one is, the weights are not worth saving."""
        if not self.recent:
            return False
        training, limit = self._median(updates), 2 * max(self.start, RANDOM_LOSS)
        has_learned = training < self.first
        both_rose = min(training, self.validation) > self.start + RISE
        return training > limit or (self.validation > limit and not has_learned) or both_rose

    def check(self, is_last: bool) -> None:
        """After each update and its validation. At the last, there is no time left for a spike to heal."""
        updates = 3 if is_last else PATIENCE
        if (is_last or len(self.recent) == PATIENCE) and self.is_high(updates):
            raise Diverged(f"the loss rose from {self.start:.3g} to {max(self._median(updates), self.validation):.3g}")
