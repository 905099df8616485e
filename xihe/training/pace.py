"""--minutes: how many updates fit in the time, and keeping to it when the machine's speed changes."""

import torch

from xihe.base import clock
from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.store.artifact import Artifact
from xihe.store.runs import read_resume_state
from xihe.training.updates import UpdateSource

CLOSING_SECONDS = 1.0  # the last save and the plot
MANY_EPOCHS = 4
# The plan stands while its forecast is within this share of the whole time, plus this share of the time that is left.
TOLERANCE, DOUBT = 0.04, 0.2
MEMORY = 0.1  # the share of the whole time over which the speed is averaged


def trial_seconds(minutes: float) -> float:
    """How long to spend on timing updates."""
    return min(0.01 * 60 * minutes, 10)


class Pace:
    """Sets the length of its source's plan. Every rank has one, and the first rank's clock counts."""

    def __init__(self, source: UpdateSource, minutes: float, device: torch.device) -> None:
        self.source, self.plan, self.minutes, self.device = source, source.plan, minutes, device
        self.earlier = 0.0  # seconds spent before an interrupt
        self.update_seconds = self.validation_seconds = self._lap_began = 0.0

    def resume(self, target: Artifact) -> bool:
        """Take up the plan of an interrupted run, if there is one."""
        stored = None if self.plan.options.restart else read_resume_state(target, settings_only=True)
        if state := stored and stored["training"].get("pace"):
            self.earlier, self.update_seconds, self.validation_seconds = state["seconds"]
            self.plan.planned, self.plan.steps, self.plan.revised = state["plan"]
        return bool(state)

    def state(self) -> dict[str, tuple[object, ...]]:
        return {
            "seconds": (self.earlier + clock.command_seconds(), self.update_seconds, self.validation_seconds),
            "plan": (self.plan.planned, self.plan.steps, self.plan.revised),
        }

    def start(self, update_seconds: float, validates_first: bool) -> None:
        """Plan a new run, from the time of a trial update."""
        plan, source = self.plan, self.source
        batches = source.summary["validation"]["samples"] / plan.global_batch_size
        self.update_seconds, self.validation_seconds = update_seconds, batches * update_seconds * source.forward_share
        for _ in range(2):  # the number of validations depends on the length, and so does the preparation
            before = validates_first * self.validation_seconds
            cost = update_seconds * (1 + source.preparation_share / max(1, plan.epochs))
            steps = self._agreed(int((self._seconds_for_updates(0) - before) / cost))
            plan.end_at(max(steps, 1))
        spent = f"{clock.command_seconds():.0f} s are spent, and an update takes {update_seconds:.2g} s"
        if steps < 1:
            raise UserError(f"--minutes {self.minutes:g} leaves no time to train: {spent}")
        if steps == plan.most_steps:
            log(f"All {steps:,} updates fit in --minutes {self.minutes:g}: {spent}")
        else:
            log(f"Chose --max_steps {steps}, to end on time: {spent}")
        if plan.epochs > MANY_EPOCHS and not plan.most_steps:
            log(f"That is {plan.epochs:,.0f} epochs, so the model may learn the data by heart. --epochs sets a limit.")

    def lap(self) -> float:
        """The seconds since the last call."""
        before, self._lap_began = self._lap_began, clock.command_seconds()
        return self._lap_began - before

    def add_update(self) -> None:
        """An update's time includes the logging and saving before it."""
        weight = min(self.update_seconds / (MEMORY * 60 * self.minutes), 0.25)
        self.update_seconds += weight * (self.lap() - self.update_seconds)

    def add_validation(self) -> None:
        self.validation_seconds = self.lap()

    def keep(self, step: int) -> None:
        """After this update, make the rest of the run longer or shorter if it would not end on time."""
        plan, left = self.plan, self._seconds_for_updates(step)
        miss = abs((plan.steps - step) * self.update_seconds - left)
        is_off = miss > TOLERANCE * 60 * self.minutes + DOUBT * max(left, 0)
        steps = self._agreed(step + max(1, round(left / self.update_seconds)) if is_off else plan.steps)
        if steps != plan.steps:
            seconds = f"{max(left, 0):,.0f} s are left for updates of {self.update_seconds:.2g} s"
            log(f"To end on time, the run will make {steps:,} updates: {seconds}")
            plan.revise(step, steps)

    def _seconds_for_updates(self, step: int) -> float:
        validations = self.plan.validations_after(step, self.source.summary["validation"]["samples"])
        spent = self.earlier + clock.command_seconds()
        return 60 * self.minutes - spent - validations * self.validation_seconds - CLOSING_SECONDS

    def _agreed(self, steps: int) -> int:
        """The first rank's, and no more than the flags allow."""
        plan = self.plan
        if plan.ranks.size > 1:
            steps = int(plan.ranks.sum(torch.tensor([steps * (plan.ranks.rank == 0)], device=self.device)))
        return min(steps, plan.most_steps or steps)
