"""Whether one role descends from another, by what each run recorded of its starting weights."""

from dataclasses import replace
from pathlib import Path

from xihe.base.files import file_fingerprint
from xihe.store.artifact import BEST, record_of
from xihe.store.checkpoint import Checkpoint
from xihe.store.runs import read_record


def _parent(role: Checkpoint, save_dir: Path) -> Checkpoint | None:
    """The weights that it started from, by content: they may have been trained again, and moved to replaced/."""
    settings = read_record(record_of(role.run_dir)).get("settings", {})
    if label := settings.get("starting role"):
        for folder in [save_dir, *sorted((save_dir / "replaced").glob("*"), reverse=True)]:
            found = replace(role, save_dir=folder, role=label.removeprefix(f"{role.name}-"))
            if found.weights_path.exists() and file_fingerprint(found.weights_path) == settings["starting weights"]:
                return found
    return None


def descends_from(role: Checkpoint, ancestor: Checkpoint) -> bool:
    """From its last weights or its best, through any number of stages."""
    line = [role]
    while (parent := _parent(line[-1], ancestor.save_dir)) and parent not in line:
        if parent in (ancestor, ancestor.as_role(ancestor.role + BEST)):
            return True
        line.append(parent)
    return False
