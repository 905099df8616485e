"""What a run shows and records: log lines, the progress bar, run.json, metrics.jsonl, loss.png and a tracker."""

import json
import platform
import subprocess
import sys
import time
from datetime import datetime, timedelta
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import torch

import xihe
from xihe.console import log, progress_bar
from xihe.devices import peak_memory
from xihe.files import read_json, write_json, write_jsonl
from xihe.result import Result
from xihe.training.plan import Plan
from xihe.training.plot import plot_losses
from xihe.training.progress import Interval, Progress
from xihe.training.trackers import TRACKERS

RECORD_VERSION = 1


def _commit() -> str | None:
    if not (xihe.ROOT / ".git").exists():
        return None
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, cwd=xihe.ROOT, capture_output=True, text=True).stdout.strip() or None
    except OSError:  # no git
        return None


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    path = run_dir / "metrics.jsonl"
    *lines, _unfinished = (path.read_text(encoding="utf-8") if path.exists() else "").split("\n")
    return [json.loads(line) for line in lines]


class Report:
    """The first rank's. A resumed run drops the lines logged after its last save, and logs them anew."""

    def __init__(
        self, target: Result, plan: Plan, progress: Progress, device: torch.device, facts: dict[str, Any]
    ) -> None:
        self.target, self.plan, self.progress, self.device = target, plan, progress, device
        self.run_dir = run_dir = target.run_dir
        self.rows = [row for row in read_metrics(run_dir) if row["step"] <= progress.step]
        write_jsonl(run_dir / "metrics.jsonl", self.rows)
        earlier = read_json(run_dir / "run.json") if (run_dir / "run.json").exists() else {}
        self.began = time.perf_counter() - earlier.get("wall_seconds", 0)
        self.facts = {
            "format_version": RECORD_VERSION,
            "command": sys.argv,
            "started": earlier.get("started", datetime.now().astimezone().isoformat(timespec="seconds")),
            "resumed_at": [*earlier.get("resumed_at", []), progress.step] if earlier else [],
            "versions": {"xihe": xihe.__version__, "python": platform.python_version()}
            | {package: version(package) for package in ("torch", "tokenizers", "numpy")},
            "commit": _commit(),
            "ranks": plan.ranks,
            "steps": plan.steps,
            **facts,
        }
        name = plan.options.report_to
        self.trackers = [TRACKERS[name](run_dir, facts["settings"])] if name else []
        self._track(self.rows)
        frozen = f" on a frozen base of {facts['frozen_bytes'] / 1e6:,.1f} MB" if facts["frozen_bytes"] else ""
        log(
            f"Training {target.label}: {facts['parameters']:,} parameters{frozen}, "
            f"{facts['device']}, {facts['precision']}\n"
            f"{plan.steps:,} updates of {plan.update_size} samples, {plan.epochs:.3g} epoch(s) of "
            f"{plan.batches_per_epoch:,} batches" + (f" on each of {plan.ranks} ranks" if plan.ranks > 1 else "")
        )
        self.bar = progress_bar(total=plan.steps, initial=progress.step, unit=" updates", smoothing=0.05)
        self.write_status("running")

    def add(self, interval: Interval, validated: dict[str, float]) -> None:
        step, plan = self.progress.step, self.plan
        scores = {name: total / interval.terms for name, total in {"loss": interval.loss, **interval.metrics}.items()}
        if interval.balance:
            scores["balance"] = interval.balance / interval.samples
        scores |= {f"val_{name}": value for name, value in validated.items()}
        row: dict[str, Any] = {
            "step": step,
            **scores,
            "lr": plan.learning_rate(step),
            "tokens": self.progress.tokens,
            "tokens_per_second": interval.tokens / interval.seconds,
        }
        self.rows.append(row)
        with (self.run_dir / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
        self._track([row])
        left = timedelta(seconds=round(self.progress.seconds / step * (plan.steps - step)))
        rate = f"{row['tokens_per_second']:,.0f} tokens/s"
        losses = "  ".join(f"{name} {value:.{0 if name.endswith('length') else 4}f}" for name, value in scores.items())
        self.bar.set_postfix_str(f"loss {row['loss']:.3f}, {rate}", refresh=False)
        log(
            f"step {step}/{plan.steps}  batch {plan.batches_done(step)}/{plan.batches_done(plan.steps)}  "
            f"{losses}  lr {row['lr']:.2e}  {rate}  {left} left"
        )
        if validated and step < plan.steps:
            self._plot()

    def _track(self, rows: list[dict[str, Any]]) -> None:
        for tracker, row in product(self.trackers, rows):
            tracker.add(row)

    def write_status(self, status: str) -> None:
        spent = {"wall_seconds": time.perf_counter() - self.began, "peak_memory_bytes": peak_memory(self.device)}
        write_json(self.run_dir / "run.json", {"status": status, **vars(self.progress), **spent, **self.facts})

    def _plot(self) -> None:
        if self.rows:
            plot_losses(self.rows, self.run_dir / "loss.png")

    def close(self, status: str) -> None:
        self.bar.close()
        self.write_status(status)
        self._plot()
        for tracker in self.trackers:
            tracker.close(status)

    def conclude(self) -> None:
        progress, target = self.progress, self.target
        print(f"Saved {target.weights_path}; the record and loss plot are in {self.run_dir}")
        if progress.best_step not in (None, progress.step):
            print(
                f"val_loss was lowest at step {progress.best_step} ({progress.best_val_loss:.4f}): {target.best_path}"
            )
