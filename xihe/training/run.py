"""What goes on around a run's updates: resuming, and when to validate, log, save and stop."""

import math
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from xihe.base.console import advice, log
from xihe.base.devices import autocast, device_name, device_of
from xihe.base.errors import UserError
from xihe.base.interrupts import Interrupted, StopRequest, deferred_signals
from xihe.store.artifact import Artifact
from xihe.store.weights import trained_weights
from xihe.training.divergence import LOSS, PROBE_SAMPLES, Diverged, Divergence, Watch
from xihe.training.objective import Metric, Objective, StepStats, evaluate
from xihe.training.pace import Pace
from xihe.training.parallel import full_tensor
from xihe.training.report import Progress, Report
from xihe.training.saver import Saver
from xihe.training.updates import DatasetUpdates, UpdateSource


class BestMetric(NamedTuple):
    """The validation metric that chooses the best weights."""

    name: str
    greater_is_better: bool


LOWEST_LOSS = BestMetric("loss", greater_is_better=False)


@dataclass(frozen=True)
class RunResult:
    target: Artifact
    steps: int  # 0 after a dry run
    metrics: dict[str, float]  # those of the last log line, such as loss and val_loss
    best_step: int | None  # None without validation

    @property
    def path(self) -> Path:
        return self.target.weights_path


def saves_in_background(device: str) -> bool:
    """A GPU would stand idle during a save. A CPU has no spare core, and would need memory for a copy."""
    return device != "cpu"


class Run:
    """Every rank has one, and all take the same decisions. Only the first reports and writes."""

    def __init__(
        self,
        source: UpdateSource,
        saver: Saver,
        best: BestMetric = LOWEST_LOSS,
        watch: Watch = LOSS,
        pace: Pace | None = None,
    ) -> None:
        self.source, self.saver, self.best, self.pace = source, saver, best, pace
        self.watch, self.divergence = watch, Divergence(lambda: 0.0, 0.0)  # stops nothing, until `begin_updates`
        self.plan, self.options, self.ranks = source.plan, source.plan.options, source.plan.ranks
        self.progress = Progress()
        self.unlogged = StepStats()  # the sums since the last log line
        self.validation: dict[str, float] = {}  # of this step, if it was validated
        self.logged: dict[str, float] = {}
        self.report: Report | None = None
        self.stop_signal = 0

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def is_finished(self) -> bool:
        return self.step == self.plan.steps

    @contextmanager
    def claim(self, dry_run: bool = False) -> Iterator[None]:
        """Hold the target's name, so that no other run writes it."""
        with self.saver.target.claim(self.saver.description) if self.ranks.rank == 0 and not dry_run else nullcontext():
            self.ranks.barrier()
            yield

    def resume(self) -> dict[str, Any]:
        """Take up an interrupted run, and return the state that it gave to `save`. A new run gets {}."""
        state = {} if self.options.restart else self.saver.resume()
        if state:
            self.progress, unlogged = Progress(**state["progress"]), state["unlogged"]
            self.source.state.update(state.get("source", {}))
            metrics = {name: Metric(*pair) for name, pair in unlogged["metrics"].items()}
            self.unlogged = StepStats(metrics, unlogged["tokens"], unlogged["seconds"])
            if self.step >= self.plan.steps:
                raise UserError(f"{self.saver.target.weights_path} has had all the updates that its data gives now")
            log(f"Resuming {self.saver.target.label} after step {self.step} (--restart starts over)")
            if self.saver.data_was_misread:
                self.progress.best_score = None  # it was of other samples
                log(
                    "The Xihe that began this run misread or left out some of its data (see CHANGELOG.md). Only the "
                    f"last {self.plan.steps - self.step:,} of {self.plan.steps:,} updates will learn it as it is read "
                    "now, so the loss may jump. For a model that is trained on it throughout, use --restart."
                )
        return state

    @contextmanager
    def running(self, dtype: torch.dtype, **facts: Any) -> Iterator[StopRequest]:
        """The updates are made inside this. `facts` go into the run's record."""
        model, target = self.saver.model, self.saver.target
        facts |= {
            "parameters": sum(weight.numel() for weight in trained_weights(model).values()),
            "frozen_bytes": sum(weight.nbytes for weight in model.parameters() if not weight.requires_grad),
            "device": device_name(device_of(model)),
            "precision": str(dtype).removeprefix("torch."),
            "settings": self.saver.settings,
            "data": self.source.summary,
        }
        if self.ranks.rank == 0:
            if self.step == 0:
                target.start_over()
            self.report = Report(target, self.plan, self.progress, self.best.name, device_of(model), facts)
        status = "failed"
        try:
            with deferred_signals() as stop:
                try:
                    yield stop
                finally:
                    self.saver.settle(wait=True)
            status = "finished" if self.is_finished else "interrupted"
        except (FloatingPointError, Diverged) as error:
            raise self._blew_up(error) from None
        finally:
            if self.report:
                self.report.close(status)
        if status == "interrupted":
            saved = f"Saved at step {self.step}: the same command resumes." if self.step else "Nothing to save."
            raise Interrupted(saved, self.stop_signal)
        if self.report:
            self.report.print_result()

    def probe(self, model: nn.Module, objective: Objective, dtype: torch.dtype) -> float:
        """The loss on the run's first samples, which even the shortest run trains on. Every rank must call this."""
        if not isinstance(self.source, DatasetUpdates):  # rollouts have no samples that stay the same
            return 0.0
        steps = range(1, min(self.plan.steps, PROBE_SAMPLES) + 1)
        samples = self.source.train.select(np.concatenate(list(map(self.plan.samples_of, steps)))[:PROBE_SAMPLES])
        with autocast(device_of(model), dtype):
            return self.watch(evaluate(model, samples, objective, self.options.batch_size, self.ranks))

    def begin_updates(self, model: nn.Module, objective: Objective, dtype: torch.dtype, start: float) -> None:
        """Watch for divergence, and time the updates. `start` is what `probe` gave before any weights were resumed."""
        self.divergence = Divergence(lambda: self.probe(model, objective, dtype), start, self.watch is LOSS)
        if self.pace:
            self.pace.lap()

    def _blew_up(self, error: Exception) -> UserError:
        rate, overflowed = self.options.learning_rate, isinstance(error, FloatingPointError)
        mend = f"\nTry the default --learning_rate or a lower one{', or another --dtype' * overflowed}"
        return UserError(
            f"the run blew up at a learning rate of {rate:g}: {error}{' is not finite' * overflowed} after "
            f"{self.step} update(s). {self.saver.what_is_kept()}"
            + advice(f"{mend}{', with --restart' * self.saver.has_saved}.")
        )

    def advance(self, stats: StepStats) -> None:
        self.progress.step += 1
        self.progress.tokens += stats.tokens
        self.progress.seconds += stats.seconds
        self.unlogged, self.validation = self.unlogged + stats, {}
        self.divergence.add(self.watch(stats.means()))
        if self.pace:
            self.pace.add_update()
        if self.report:
            self.report.bar.total = self.plan.steps
            self.report.bar.update()

    def keep_pace(self) -> None:
        """Every rank must call this."""
        if self.pace and not self.is_finished:
            self.pace.keep(self.step)

    @property
    def has_validation(self) -> bool:
        return self.source.summary["validation"]["samples"] > 0

    def log_start(self, metrics: dict[str, float]) -> None:
        """The starting weights' validation, against which the later ones show gain or damage."""
        if "loss" in metrics:
            self.progress.initial_val_loss = metrics["loss"]
            log(f"step 0/{self.plan.steps}  val_loss {metrics['loss']:.4f}")
        elif self.report:
            self.report.add_start({f"val_{name}": value for name, value in metrics.items()})

    def validation_is_due(self) -> bool:
        return self.plan.validation_is_due(self.step, self.source.summary["validation"]["samples"])

    def add_validation(self, metrics: dict[str, float]) -> None:
        if not math.isfinite(metrics.get("loss", 0)):
            raise FloatingPointError("the validation loss")
        if self.pace:
            self.pace.add_validation()
        self.validation, self.progress.val_loss = metrics, metrics.get("loss")
        score, best = metrics[self.best.name], self.progress.best_score
        is_best = best is None or (score > best if self.best.greater_is_better else score < best)
        if is_best and not self.divergence.is_high():
            self.progress.best_score, self.progress.best_step = score, self.step

    def log_is_due(self) -> bool:
        return bool(self.validation) or self.plan.is_due(self.step, self.options.log_interval)

    def log(self) -> None:
        self.logged = self.unlogged.means() | {f"val_{name}": value for name, value in self.validation.items()}
        if self.report:
            self.report.add(self.logged, self.unlogged.tokens / self.unlogged.seconds)
        self.unlogged = StepStats()

    def should_stop(self, stop: StopRequest) -> bool:
        """Whether any rank has received a signal. Every rank must ask. A run that blew up ends here."""
        received = stop.signal
        if self.ranks.any(received != 0, device_of(self.saver.model)):
            self.stop_signal = received or signal.SIGTERM
        self.divergence.check(self.stop_signal != 0, self.is_finished)
        return self.stop_signal != 0

    def save_is_due(self) -> bool:
        wanted = self.is_finished or self.stop_signal != 0 or self.progress.best_step == self.step
        is_routine = self.plan.is_due(self.step, self.options.save_interval) and not self.divergence.is_high()
        return self.step > 0 and (wanted or is_routine)

    def save(self, state: dict[str, Any]) -> None:
        """`state` is what the trainer itself needs in order to resume. Every rank must call this."""
        weights, in_background = {}, saves_in_background(device_of(self.saver.model).type)
        for name, weight in trained_weights(self.saver.model).items():
            gathered = full_tensor(weight.detach())  # all ranks take part, and one keeps it
            if self.report:
                weights[name] = gathered.cpu()
        if self.report:
            metrics = {name: tuple(metric) for name, metric in self.unlogged.metrics.items()}
            state = state | {"progress": asdict(self.progress), "unlogged": vars(self.unlogged) | {"metrics": metrics}}
            state |= {"source": self.source.state} if self.source.state else {}
            state |= {"pace": self.pace.state()} if self.pace else {}
            save = self.saver.save_in_background if in_background else self.saver.save
            save(weights, None if self.is_finished else state, self.progress.best_step == self.step)
            self.report.write_status("running")

    def result(self) -> RunResult:
        return RunResult(self.saver.target, self.step, self.logged, self.progress.best_step)
