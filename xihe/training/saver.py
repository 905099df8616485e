"""Saving a run, and picking an interrupted one up again."""

from dataclasses import asdict
from typing import Any

import torch

from xihe.checkpoint import RoleFacts, save_tensors
from xihe.errors import UserError
from xihe.files import file_fingerprint
from xihe.interfaces import LanguageModel
from xihe.training.options import TrainOptions
from xihe.training.stage import RESUME_VERSION, Stage, read_resume_state


class Saver:
    def __init__(
        self, stage: Stage, model: LanguageModel, options: TrainOptions, update_size: int, data: dict[str, Any]
    ) -> None:
        self.source, self.target, self.tokenizer, self.model = stage.source, stage.target, stage.tokenizer, model
        self.config = asdict(model.config)
        trained_length = max(options.max_seq_len, self.source.facts().max_seq_len if self.source else 0)
        self.facts = RoleFacts(data["train"]["kind"] != "text", trained_length, self.config["rope_theta"])
        self.settings = options.learning_settings() | {  # all that a resumed run must have unchanged
            "samples per update": update_size,
            "training data": data["train"]["fingerprint"],
            "validation data": data["validation"]["fingerprint"],
            "tokenizer": self.tokenizer.fingerprint,
            "starting weights": file_fingerprint(self.source.weights_path) if self.source else None,
        }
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
        self.model.load_state_dict(state["weights"])
        self.has_saved, self.source_dir = True, state["source_dir"]
        return state["training"]

    def begin_afresh(self) -> None:
        self.target.check_writable(self.config, self.tokenizer)
        self.target.clear_run_dir()

    def save(self, training: dict[str, Any] | None, is_best: bool) -> None:
        """Write the weights, and the `training` state to resume from: None once the run is finished.

        The resume file holds its own copy of the weights, so a kill between two files cannot mismatch them.
        """
        weights = {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}
        if not all(torch.isfinite(tensor).all() for tensor in weights.values()):
            raise FloatingPointError("a weight")
        target = self.target
        if not self.has_saved:
            self._replace_earlier_result()
        target.register(self.config, self.tokenizer, self.facts)
        if is_best:
            save_tensors(target.best_path, weights)
        if training is not None:
            state = {"settings": self.settings, "source_dir": self.source_dir, "weights": weights, "training": training}
            save_tensors(target.resume_path, {"format_version": RESUME_VERSION, **state})
        save_tensors(target.weights_path, weights)
        if training is None:
            target.resume_path.unlink(missing_ok=True)

    def _replace_earlier_result(self) -> None:
        source, target = self.source, self.target
        moved_to = target.set_aside(self.config, self.tokenizer)
        if source and moved_to and source.is_rewritten_by(target):
            folder = moved_to if source.save_dir == target.save_dir else source.save_dir
            self.source_dir = folder.relative_to(target.save_dir).as_posix()
        self.has_saved = True
