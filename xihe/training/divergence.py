"""Telling a run that blew up from one that is only noisy. It needs no torch.

The logged losses cannot: one batch may be far harder than another, and validation loss rises in a healthy run that
overfits. So they only raise a suspicion. What decides is the loss on the same few training samples, before and now.
"""

from collections.abc import Callable
from operator import itemgetter

PROBE_SAMPLES = 16
RISE = 2.0  # nats a token: the right tokens have become seven times less likely
LOWEST_LIMIT = 5.0  # from a loss near zero, the first steps at a sound rate can rise by more than RISE
SCAR = 1.0  # a run whose loss once passed the limit must end within this of its start
PATIENCE = 1000.0  # the excess loss, summed over updates, after which a spike is not expected to heal

Watch = Callable[[dict[str, float]], float]  # from an objective's metrics, a loss per token
LOSS: Watch = itemgetter("loss")


def chosen_token_loss(beta: float, length_normalize: bool) -> Watch:
    """How far the chosen answers' loss per token is above the reference's.

    DPO's own loss would not do: it jumps on one long pair, and is zero for a wrecked model that ranks them rightly.
    """
    return lambda means: -means["chosen_reward"] / beta / (1 if length_normalize else means.get("chosen_length", 1))


def distillation_token_loss(alpha: float, temperature: float) -> Watch:
    """Its loss, without the factor T^2 by which KL is no longer in nats."""
    return lambda means: means["loss"] - (1 - alpha) * means.get("kl", 0) * max(0, 1 - temperature**-2)


class Diverged(Exception):
    """The message says how the loss moved."""


class Divergence:
    def __init__(self, probe: Callable[[], float], start: float, must_heal: bool = True) -> None:
        """`probe` gives the present weights' loss on those samples, and `start` is that of the run's first weights.

        `must_heal` is for a loss that training lowers. That of DPO's chosen answers may rise in a healthy run.
        """
        self.probe, self.start, self.must_heal = probe, start, must_heal
        self.limit = max(self.start + RISE, self.start * 1.25, LOWEST_LIMIT)
        self.updates, self.excess, self.has_spiked = 0, 0.0, False
        self.now: float | None = self.start  # None until it is needed

    def add(self, loss: float) -> None:
        """An update's training loss."""
        self.updates, self.now = self.updates + 1, None
        self.excess = max(0.0, self.excess + loss - self.limit)
        self.has_spiked |= loss > self.limit

    def is_high(self) -> bool:
        """Whether the weights are far worse than those that the run began with, and so not worth saving."""
        if not self.excess and self.updates > 3:  # the first losses say little of what their updates did
            return False
        return self._is_above(self.limit)

    def _is_above(self, limit: float) -> bool:
        if self.now is None:
            self.now = self.probe()
        return not self.now <= limit  # NaN is above all

    def check(self, is_stopping: bool, is_finished: bool) -> None:
        if is_stopping or is_finished or self.excess > PATIENCE:
            never_healed = is_finished and self.must_heal and self.has_spiked and self._is_above(self.start + SCAR)
            if never_healed or self.is_high():
                raise Diverged(f"the loss on the same training samples rose from {self.start:z.2f} to {self.now:.2f}")
            self.excess = 0.0
