"""Saving a run, and picking an interrupted one up again."""

import shutil
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from xihe.base.errors import UserError
from xihe.base.files import file_fingerprint
from xihe.store.artifact import Artifact
from xihe.store.checkpoint import Checkpoint
from xihe.store.runs import read_record, read_resume_state, write_resume_state
from xihe.store.weights import load_trained_weights

_DATA = {"training data", "validation data"}


class Saver:
    def __init__(
        self,
        model: nn.Module,
        target: Artifact,
        description: Any,
        settings: dict[str, Any],
        start: Checkpoint | None = None,
    ) -> None:
        """`settings` are all that a resumed run must have unchanged."""
        self.model, self.target, self.description, self.start = model, target, description, start
        self.settings = settings
        self.has_saved = False
        self.pending: Future[None] | None = None  # a save that is being written
        self.data_was_misread = False  # by the released version, which began this run
        self.moved_to: Path | None = None  # where an earlier result went
        self.source_dir: str | None = None  # where the starting weights went, if this run took their place

    def resume(self) -> dict[str, Any]:
        """Load an interrupted run's weights, and return the `training` state that was saved with them, or {}."""
        state = read_resume_state(self.target)
        if state is None:
            return {}
        changed = {name: was for name, was in state["settings"].items() if was != self.settings.get(name)}
        if changed and changed.keys() <= _DATA and state["format_version"] == 1 and self._has_the_same_files():
            self.data_was_misread = True
        elif changes := [f"  {name}: was {was}, is now {self.settings.get(name)}" for name, was in changed.items()]:
            advice = "Run it as it was to resume it, or add --restart to start over."
            raise UserError("\n".join([f"an interrupted run of {self.target.label} differs:", *changes, advice]))
        load_trained_weights(self.model, state["weights"])
        self.has_saved, self.source_dir = True, state["source_dir"]
        return state["training"]

    def _has_the_same_files(self) -> bool:
        """Whether the command is the one in the run's record, and each file that it read then is unchanged."""
        record = read_record(self.target.run_dir)
        if not record or record["command"][1:] != sys.argv[1:]:
            return False
        return all(
            Path(path).is_file() and file_fingerprint(Path(path)) == fingerprint
            for part in record["data"].values()
            for path, fingerprint in part["files"].items()
        )

    def save(self, weights: dict[str, torch.Tensor], training: dict[str, Any] | None, is_best: bool) -> None:
        """Write the weights, and the `training` state to resume from: None once the run is finished.

        The resume file holds its own copy of the weights, so a kill between two files cannot mismatch them.
        """
        if not all(torch.isfinite(tensor).all() for tensor in weights.values()):
            raise FloatingPointError("a weight")
        target, start, description = self.target, self.start, self.description
        with target.saving(description, is_first=not self.has_saved) as (drafts, moved_to):
            if start and moved_to and start.is_rewritten_by(target):
                folder = moved_to if start.save_dir == target.save_dir else start.save_dir
                self.source_dir = folder.relative_to(target.save_dir).as_posix()
            if is_best:
                target.write(drafts.of(target.best_path), weights, description)
            if training is not None:
                state = {"settings": self.settings, "source_dir": self.source_dir, "training": training}
                write_resume_state(drafts.of(target.resume_path), state | {"weights": weights})
            target.write(drafts.of(target.weights_path), weights, description)
        self.has_saved, self.moved_to = True, self.moved_to or moved_to
        if training is None:
            target.resume_path.unlink(missing_ok=True)
        for folder in (*target.run_dir.glob("optimizer-*"), *target.run_dir.glob("checkpoint-*")):  # FSDP's, Trainer's
            if folder.name != (training or {}).get("folder"):
                shutil.rmtree(folder)

    def save_in_background(
        self, weights: dict[str, torch.Tensor], training: dict[str, Any] | None, is_best: bool
    ) -> None:
        """Copy everything to the host now, and write it while training goes on. `settle` must follow."""
        copies = tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), (weights, training))
        writer = ThreadPoolExecutor(1)
        self.pending = writer.submit(self.save, copies[0], copies[1], is_best)
        writer.shutdown(wait=False)

    def settle(self, wait: bool) -> None:
        """If the save in the background has failed, raise its error."""
        if self.pending and (wait or self.pending.done()):
            pending, self.pending = self.pending, None
            pending.result()

    def what_is_kept(self) -> str:
        """For a run that has to stop without saving."""
        path = self.target.weights_path
        if not self.has_saved:
            return f"Nothing was saved, and {path} is unchanged." if path.exists() else "Nothing was saved."
        earlier = f", and the result that it replaced is in {self.moved_to}" if self.moved_to else ""
        return f"{path} is its last save before that{earlier}."
