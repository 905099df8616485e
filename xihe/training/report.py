"""What a run shows and records: log lines, the progress bar, run.json, metrics.jsonl, loss.png and a tracker."""

import json
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import torch

from xihe import ROOT, __version__
from xihe.base.console import advice, log, progress_bar
from xihe.base.devices import peak_memory
from xihe.base.files import atomic_write, write_jsonl
from xihe.store.artifact import Artifact
from xihe.store.runs import leading_metric, read_metrics, read_record, with_initial_loss, write_record
from xihe.training.plan import Plan
from xihe.training.trackers import TRACKERS


def _commit() -> str | None:
    if not (ROOT / ".git").exists():
        return None
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None
    except OSError:  # no git
        return None


@dataclass
class Progress:
    """How far a run has come. It is saved with the run, so that the logs resume as exactly as the weights."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # spent in updates
    initial_val_loss: float | None = None  # of the starting weights
    val_loss: float | None = None
    best_score: float | None = None
    best_step: int | None = None


def _shown(scores: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:z.{0 if name.endswith('length') else 4}f}" for name, value in scores.items())


class Report:
    """The first rank's. A resumed run drops the lines logged after its last save, and logs them anew."""

    def __init__(
        self, target: Artifact, plan: Plan, progress: Progress, best: str, device: torch.device, facts: dict[str, Any]
    ) -> None:
        self.target, self.plan, self.progress, self.device = target, plan, progress, device
        self.run_dir = run_dir = target.run_dir
        self.best = f"val_{best}"
        self.rows = [row for row in read_metrics(run_dir) if row["step"] <= progress.step]
        self.failed: set[str] = set()
        with self._expendable("metrics.jsonl"):
            write_jsonl(run_dir / "metrics.jsonl", self.rows)
        earlier = read_record(run_dir)
        self.began = time.perf_counter() - earlier.get("wall_seconds", 0)
        self.facts = {
            "command": sys.argv,
            "started": earlier.get("started", datetime.now().astimezone().isoformat(timespec="seconds")),
            "resumed_at": [*earlier.get("resumed_at", []), progress.step] if earlier else [],
            "versions": {"xihe": __version__, "python": platform.python_version()}
            | {package: version(package) for package in ("torch", "tokenizers", "numpy")},
            "commit": _commit(),
            "ranks": plan.ranks.size,
            **facts,
        }
        name = plan.options.report_to
        self.trackers = [TRACKERS[name](run_dir, facts["settings"])] if name else []
        self._track(self.rows)
        start = f" from {role}" if (role := facts["settings"].get("starting role")) else ""
        frozen = f" on a frozen base of {facts['frozen_bytes'] / 1e6:,.1f} MB" if facts["frozen_bytes"] else ""
        log(
            f"Training {target.label}{start}: {facts['parameters']:,} parameters{frozen}, "
            f"{facts['device']}, {facts['precision']}\n"
            f"{plan.steps:,} updates of {plan.global_batch_size} samples, {plan.epochs:.3g} epoch(s) of "
            f"{plan.batches_per_epoch:,} batches"
            + (f" on each of {plan.ranks.size} ranks" if plan.ranks.size > 1 else "")
        )
        self.bar = progress_bar(total=plan.steps, initial=progress.step, unit=" updates", smoothing=0.05)
        self.write_status("running")

    @contextmanager
    def _expendable(self, what: str) -> Iterator[None]:
        """No record is worth the training that would be lost if its failure ended the run."""
        try:
            yield
        except Exception as error:
            if what not in self.failed:
                log(f"Could not write {what}, and going on without it: {error.__cause__ or error}")
            self.failed.add(what)
        else:
            self.failed.discard(what)

    def add(self, scores: dict[str, float], tokens_per_second: float) -> None:
        step, plan = self.progress.step, self.plan
        row: dict[str, Any] = {
            "step": step,
            **scores,
            "lr": plan.learning_rate(step),
            "tokens": self.progress.tokens,
            "tokens_per_second": tokens_per_second,
        }
        self._record(row)
        left = timedelta(seconds=round(self.progress.seconds / step * (plan.steps - step)))
        rate, lead = f"{row['tokens_per_second']:,.0f} tokens/s", leading_metric([row])
        self.bar.set_postfix_str(f"{lead} {row[lead]:.3f}, {rate}", refresh=False)
        log(
            f"step {step}/{plan.steps}  batch {plan.batches_done(step)}/{plan.batches_done(plan.steps)}  "
            f"{_shown(scores)}  lr {row['lr']:.2e}  {rate}  {left} left"
        )
        if f"val_{lead}" in scores and step < plan.steps:
            self._plot()

    def add_start(self, scores: dict[str, float]) -> None:
        """The validation of the starting weights, where there is no loss to stand for it."""
        self._record({"step": 0, **scores})
        log(f"step 0/{self.plan.steps}  {_shown(scores)}")

    def _record(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        with self._expendable((path := self.run_dir / "metrics.jsonl").name):
            if path.name in self.failed:  # it lacks lines, and may end in half of one
                write_jsonl(path, self.rows)
            else:
                with path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(row) + "\n")
        self._track([row])

    def _track(self, rows: list[dict[str, Any]]) -> None:
        for tracker, row in product(self.trackers, rows):
            with self._expendable(f"to {self.plan.options.report_to}"):
                tracker.add(row)

    def write_status(self, status: str) -> None:
        spent = {"wall_seconds": time.perf_counter() - self.began, "peak_memory_bytes": peak_memory(self.device)}
        progress = {f"best_{self.best}" if key == "best_score" else key: x for key, x in vars(self.progress).items()}
        with self._expendable("run.json"):
            write_record(self.run_dir, {"status": status, "steps": self.plan.steps, **progress, **spent, **self.facts})

    def _plot(self) -> None:
        if self.rows:
            with self._expendable("loss.png"):
                plot_losses(with_initial_loss(self.rows, self.progress.initial_val_loss), self.run_dir / "loss.png")

    def close(self, status: str) -> None:
        self.bar.close()
        self.write_status(status)
        self._plot()
        for tracker in self.trackers:
            with self._expendable(f"to {self.plan.options.report_to}"):
                tracker.close(status)

    def print_result(self) -> None:
        progress, target = self.progress, self.target
        print(f"Saved {target.weights_path}; the record and loss plot are in {self.run_dir}")
        if progress.best_step not in (None, progress.step):
            print(f"{self.best} was best at step {progress.best_step} ({progress.best_score:.4f}): {target.best_path}")
        if (before := progress.initial_val_loss) and (after := progress.val_loss) and after > 1.001 * before:
            mend = advice(" Try a lower --learning_rate, or fewer updates.")
            log(f"val_loss rose from {before:.4f} to {after:.4f}.{mend}")


def plot_losses(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, so not before the first update
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 5), dpi=110, layout="constrained")
    lead = leading_metric(rows)
    losses, rates = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    for axes, key, style in (
        (losses, lead, {"label": "training", "linewidth": 1}),
        (losses, f"val_{lead}", {"label": "validation", "marker": "o"}),
        (rates, "lr", {"color": "grey"}),
    ):
        if points := [(row["step"], row[key]) for row in rows if key in row]:
            axes.plot(*zip(*points, strict=True), **{"marker": "." if len(points) < 30 else "", **style})
            axes.grid(alpha=0.3)
    losses.set(ylabel=lead)
    if lead == "loss":  # the first steep fall would flatten the rest
        settled = max(row.get(key, 0) for row in rows[len(rows) // 20 :] for key in ("loss", "val_loss"))
        lowest = min(row[key] for row in rows for key in ("loss", "val_loss") if key in row)
        margin = 0.05 * (settled - lowest) + 0.01
        losses.set(ylim=(lowest - margin, settled + 3 * margin))
    losses.legend()
    rates.set(xlabel="update", ylabel="learning rate", ylim=(0, None))
    rates.xaxis.set_major_locator(MaxNLocator(integer=True))
    with atomic_write(path) as file:
        figure.savefig(file, format="png")
