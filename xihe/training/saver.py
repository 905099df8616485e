"""Saving a run, and picking an interrupted one up again."""

from typing import Any

import torch

from xihe.checkpoint import Checkpoint
from xihe.errors import UserError
from xihe.interfaces import LanguageModel
from xihe.result import Result, save_tensors
from xihe.training.stage import RESUME_VERSION, read_resume_state
from xihe.weights import load_trained_weights


class Saver:
    def __init__(
        self,
        model: LanguageModel,
        target: Result,
        description: Any,
        settings: dict[str, Any],
        source: Checkpoint | None = None,
    ) -> None:
        """`settings` are all that a resumed run must have unchanged."""
        self.model, self.target, self.description, self.source = model, target, description, source
        self.settings = settings
        self.has_saved = False
        self.source_dir: str | None = None  # where the starting weights went, if this run took their place

    def resume(self) -> dict[str, Any] | None:
        """Load an interrupted run's weights, and return the `training` state that was saved with them."""
        state = read_resume_state(self.target)
        if state is None:
            return None
        changes = [
            f"  {name}: was {was}, is now {self.settings.get(name)}"
            for name, was in state["settings"].items()
            if was != self.settings.get(name)
        ]
        if changes:
            advice = "Run it as it was to resume it, or add --restart to begin afresh."
            raise UserError("\n".join([f"an interrupted run of {self.target.label} differs:", *changes, advice]))
        load_trained_weights(self.model, state["weights"])
        self.has_saved, self.source_dir = True, state["source_dir"]
        return state["training"]

    def begin_afresh(self) -> None:
        self.target.begin_afresh(self.description)

    def save(self, weights: dict[str, torch.Tensor], training: dict[str, Any] | None, is_best: bool) -> None:
        """Write the weights, and the `training` state to resume from: None once the run is finished.

        The resume file holds its own copy of the weights, so a kill between two files cannot mismatch them.
        """
        if not all(torch.isfinite(tensor).all() for tensor in weights.values()):
            raise FloatingPointError("a weight")
        target = self.target
        if not self.has_saved:
            self._replace_earlier_result()
        if is_best:
            target.write(target.best_path, weights, self.description)
        if training is not None:
            state = {"settings": self.settings, "source_dir": self.source_dir, "weights": weights, "training": training}
            save_tensors(target.resume_path, {"format_version": RESUME_VERSION, **state})
        target.write(target.weights_path, weights, self.description)
        if training is None:
            target.resume_path.unlink(missing_ok=True)

    def _replace_earlier_result(self) -> None:
        source, target = self.source, self.target
        moved_to = target.set_aside(self.description)
        if source and moved_to and source.is_rewritten_by(target):
            folder = moved_to if source.save_dir == target.save_dir else source.save_dir
            self.source_dir = folder.relative_to(target.save_dir).as_posix()
        self.has_saved = True
