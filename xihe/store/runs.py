"""A run's folder: its record (run.json), its log (metrics.jsonl) and, until it finishes, its resume state."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from xihe.adapters import METHODS
from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.base.files import read_json, write_json, write_jsonl
from xihe.store.artifact import Artifact
from xihe.store.weights import load_tensors, map_tensors, save_tensors

RECORD_VERSION = 1
RESUME_VERSION = 2


def read_record(run_dir: Path) -> dict[str, Any]:
    """Empty for weights that have no record, or a damaged one."""
    try:
        return read_json(run_dir / "run.json")
    except FileNotFoundError:
        return {}
    except ValueError:
        log(f"{run_dir / 'run.json'} is damaged, and is ignored.")
        return {}


def write_record(run_dir: Path, record: dict[str, Any]) -> None:
    write_json(run_dir / "run.json", {"format_version": RECORD_VERSION, **record})


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    return _read_log(run_dir / "metrics.jsonl")


def _read_log(path: Path) -> list[dict[str, Any]]:
    rows = []
    *lines, _unfinished = (path.read_bytes() if path.exists() else b"").split(b"\n")
    for line in lines:
        with suppress(ValueError):
            rows.append(json.loads(line))
    if len(rows) < len(lines):
        log(f"{path} has {len(lines) - len(rows):,} damaged line(s), which are left out.")
    return rows


def leading_metric(rows: list[dict[str, Any]]) -> str:
    """What shows a run's progress. Where there is a reward, the loss stays near zero and says nothing."""
    return "reward" if "reward" in rows[-1] or "loss" not in rows[-1] else "loss"


class SampleLog:
    """samples.jsonl: a few of the answers that a model gave while it learned from its own."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "samples.jsonl"

    def read(self) -> list[dict[str, Any]]:
        return _read_log(self.path)

    def add(self, row: dict[str, Any]) -> None:
        with suppress(OSError), self.path.open("a", encoding="utf-8") as file:  # not worth ending the run for
            file.write(json.dumps(row, ensure_ascii=False) + "\n")

    def drop_from(self, step: int) -> None:
        """A resumed run makes these again."""
        with suppress(OSError):
            write_jsonl(self.path, [row for row in self.read() if row["step"] < step])


def with_initial_loss(rows: list[dict[str, Any]], initial_val_loss: float | None) -> list[dict[str, Any]]:
    """For plots. The log has a row for updates alone, and the record has the validation before the first."""
    return rows if initial_val_loss is None else [{"step": 0, "val_loss": initial_val_loss}, *rows]


def write_resume_state(path: Path, state: dict[str, Any]) -> None:
    save_tensors(path, {"format_version": RESUME_VERSION, **state})


def read_resume_state(target: Artifact, settings_only: bool = False) -> dict[str, Any] | None:
    """The state of an interrupted run. A finished run leaves none."""
    if not target.resume_path.exists():
        return None
    try:
        state = (map_tensors if settings_only else load_tensors)(target.resume_path)
    except UserError as error:
        raise UserError(f"{error}. Remove it to start over") from None
    if state.get("format_version") not in (1, RESUME_VERSION):
        raise UserError(f"{target.resume_path} was written by a newer Xihe")
    if state["format_version"] == 1:
        _migrate_version_1(state)
    state["settings"] = {"--minutes": None, "--size": None} | state["settings"]  # flags that it may not have known
    return state


def _migrate_version_1(state: dict[str, Any]) -> None:
    """Version 1 had one count for all metrics, and other names for some keys and flags."""
    settings, training = state["settings"], state["training"]
    for method in METHODS:
        settings.pop(f"--{method}_name", None)  # the run's folder has the name
    if "--method" in settings:
        settings["--peft_method"] = settings.pop("--method")
    progress, old = training["progress"], training.pop("interval")
    if folder := training.pop("slices", None) or training.pop("checkpoint", None):  # FSDP's, or the Trainer's
        training["folder"] = folder
    progress["best_score"] = progress.pop("best_val_loss")
    metrics = {name: (total, old["terms"]) for name, total in {"loss": old["loss"], **old["metrics"]}.items()}
    metrics |= {"balance": (old["balance"], old["samples"])} if old["balance"] else {}
    training["unlogged"] = {"metrics": metrics, "tokens": old["tokens"], "seconds": old["seconds"]}
