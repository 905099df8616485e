"""All that goes on around the updates of a run: resuming, validating, logging, saving and stopping."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch

from xihe.console import log
from xihe.devices import device_name
from xihe.errors import UserError
from xihe.interfaces import Samples
from xihe.training.interrupts import StopRequest, deferred_signals
from xihe.training.options import RunOptions
from xihe.training.plan import Plan
from xihe.training.progress import Interval, Progress
from xihe.training.report import Report
from xihe.training.saver import Saver
from xihe.training.sharding import whole
from xihe.weights import trained_weights


def run_settings(options: RunOptions, plan: Plan, train: Samples, validation: Samples) -> dict[str, Any]:
    return options.learning_settings() | {
        "samples per update": plan.update_size,
        "training data": train.summary()["fingerprint"],
        "validation data": validation.summary()["fingerprint"],
    }


class Bookkeeper:
    """Every rank has one, and all take the same decisions. Only the first reports and saves."""

    def __init__(
        self,
        plan: Plan,
        saver: Saver,
        rank: int,
        train: Samples,
        validation: Samples,
        validate: Callable[[], dict[str, float]],
    ) -> None:
        self.plan, self.options, self.saver, self.rank = plan, plan.options, saver, rank
        self.data = {"train": train.summary(), "validation": validation.summary()}
        self.validation_size, self.validate = len(validation), validate
        self.progress, self.interval = Progress(), Interval()
        self.report: Report | None = None
        self.is_best = False
        self.stopped_by = 0  # the signal that the ranks agreed to stop for

    def resume(self) -> dict[str, Any] | None:
        """Take up an interrupted run, if there is one, and return the state that it gave to `save`."""
        state = None if self.options.restart else self.saver.resume()
        if state:
            self.progress, self.interval = Progress(**state["progress"]), Interval(**state["interval"])
            log(f"Resuming {self.saver.target.label} after step {self.progress.step} (--restart begins afresh)")
        return state

    @contextmanager
    def running(self, device: torch.device, dtype: torch.dtype, **facts: Any) -> Iterator[StopRequest]:
        """The updates are made inside this."""
        model, progress = self.saver.model, self.progress
        facts |= {
            "parameters": sum(weight.numel() for weight in trained_weights(model).values()),
            "frozen_bytes": sum(weight.nbytes for weight in model.parameters() if not weight.requires_grad),
            "device": device_name(device),
            "precision": str(dtype).removeprefix("torch."),
            "settings": self.saver.settings,
            "data": self.data,
        }
        if self.rank == 0:
            if not progress.step:
                self.saver.begin_afresh()
            self.report = Report(self.saver.target, self.plan, progress, device, facts)
        status = "failed"
        try:
            with deferred_signals() as stop:
                yield stop
            status = "finished" if progress.step == self.plan.steps else "interrupted"
        except FloatingPointError as error:
            raise UserError(
                f"{error} is not finite after {progress.step} update(s), so nothing more was saved.\n"
                "Try a lower --learning_rate or another --dtype, with --restart."
            ) from None
        finally:
            if self.report:
                self.report.close(status)
        if status == "interrupted":
            saved = f"Saved at step {progress.step}: the same command resumes." if progress.step else "Nothing to save."
            log(f"Interrupted. {saved}")
            raise SystemExit(128 + self.stopped_by)
        if self.report:
            self.report.conclude()

    def after(self, update: Interval | None, stopped_by: int) -> bool:
        """Take note of an update, or of None for one that was given up halfway. Returns whether to save now."""
        plan, progress = self.plan, self.progress
        self.stopped_by, self.is_best = stopped_by, False
        if update is None:
            return progress.step > 0
        self.interval += update
        progress.advance(update)
        if self.report:
            self.report.bar.update()
        validating = self.validation_size > 0 and plan.validation_due(progress.step, self.validation_size)
        measured = self.validate() if validating else {}
        if validating:
            if not math.isfinite(measured["loss"]):
                raise FloatingPointError("the validation loss")
            self.is_best = progress.note_validation(measured["loss"])
        if validating or plan.due(progress.step, self.options.log_interval):
            if self.report:
                self.report.add(self.interval, measured)
            self.interval = Interval()
        return bool(stopped_by) or self.is_best or plan.due(progress.step, self.options.save_interval)

    def save(self, state: dict[str, Any]) -> None:
        """`state` is what the trainer itself needs in order to resume."""
        weights = {}
        for name, weight in trained_weights(self.saver.model).items():
            gathered = whole(weight.detach())  # all ranks take part, and one keeps it
            if self.report:
                weights[name] = gathered.cpu()
        if self.report:
            state = state | {"progress": asdict(self.progress), "interval": asdict(self.interval)}
            self.saver.save(weights, state if self.progress.step < self.plan.steps else None, self.is_best)
            self.report.write_status("running")
