"""A run's folder: its record (run.json), its log (metrics.jsonl) and, until it finishes, its resume state."""

import json
from pathlib import Path
from typing import Any

from xihe.adapters import METHODS
from xihe.base.errors import UserError
from xihe.base.files import read_json, write_json
from xihe.store.artifact import Artifact
from xihe.store.weights import load_tensors, save_tensors

RECORD_VERSION = 1
RESUME_VERSION = 2


def read_record(run_dir: Path) -> dict[str, Any]:
    """Empty for weights that have no record."""
    return read_json(run_dir / "run.json") if (run_dir / "run.json").exists() else {}


def write_record(run_dir: Path, record: dict[str, Any]) -> None:
    write_json(run_dir / "run.json", {"format_version": RECORD_VERSION, **record})


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    path = run_dir / "metrics.jsonl"
    *lines, _unfinished = (path.read_text(encoding="utf-8") if path.exists() else "").split("\n")
    return [json.loads(line) for line in lines]


def with_initial_loss(rows: list[dict[str, Any]], initial_val_loss: float | None) -> list[dict[str, Any]]:
    """For plots. The log has a row for updates alone, and the record has the validation before the first."""
    return rows if initial_val_loss is None else [{"step": 0, "val_loss": initial_val_loss}, *rows]


def write_resume_state(target: Artifact, state: dict[str, Any]) -> None:
    save_tensors(target.resume_path, {"format_version": RESUME_VERSION, **state})


def read_resume_state(target: Artifact) -> dict[str, Any] | None:
    """The state of an interrupted run. A finished run leaves none."""
    if not target.resume_path.exists():
        return None
    try:
        state = load_tensors(target.resume_path)
    except UserError as error:
        raise UserError(f"{error}. Remove it to start over") from None
    if state.get("format_version") not in (1, RESUME_VERSION):
        raise UserError(f"{target.resume_path} was written by a newer Xihe")
    if state["format_version"] == 1:
        _migrate_version_1(state)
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
