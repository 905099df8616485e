"""The flags of training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpt_from_scratch.flags import DeviceFlags
from xihe.base.errors import UserError
from xihe.base.flags import REQUIRED, option


@dataclass(kw_only=True)
class Options(DeviceFlags):
    data_dir: Path = option(REQUIRED, "a folder that prepare_data wrote")
    checkpoint_dir: Path = option(REQUIRED, "where best.npz and latest.npz go")
    init_from: Path | None = option(None, "start from this checkpoint's weights and shape, with a new optimizer")
    restart: bool = option(False, "set an interrupted run aside instead of resuming it")

    seq_len: int | None = option(None, "tokens per window (default: the checkpoint's, or the data's)", at_least=2)
    d_model: int | None = option(None, "width (default: 192)", at_least=1)
    n_layers: int | None = option(None, "blocks (default: 4)", at_least=1)
    n_heads: int | None = option(None, "attention heads (default: 6)", at_least=1)

    steps: int = option(2000, "updates of the weights", at_least=1)
    batch_size: int = option(16, "windows that are computed at once", at_least=1)
    accumulation_steps: int = option(1, "batches per update", at_least=1)
    min_mask_frac: float = option(0.0, "draw only windows with this share of supervised tokens", at_least=0, at_most=1)
    lr: float = option(1e-3, "peak learning rate", above=0)
    min_lr: float | None = option(None, "last learning rate (default: a tenth of --lr)", at_least=0)
    warmup_steps: int | None = option(None, "steps up to the peak (default: a twentieth of --steps)", at_least=0)
    weight_decay: float = option(0.01, "AdamW's decay of the blocks' matrices", at_least=0)
    grad_clip: float = option(1.0, "longest gradient; 0 for no limit", at_least=0)
    dropout: float = option(0.0, "on the embeddings and on each branch's output", at_least=0, below=1)
    seed: int = option(0, "decides the first weights, the windows and dropout", at_least=0)

    eval_every: int = option(200, "steps between validations", at_least=1)
    eval_iters: int = option(20, "the most batches in a validation", at_least=1)
    save_every: int = option(200, "steps between writes of latest.npz", at_least=1)
    log_every: int = option(50, "steps between lines of the log", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_lr is not None and self.min_lr > self.lr:
            raise UserError(f"--min-lr {self.min_lr} is above --lr {self.lr}. Lower it, or leave it out")

    @property
    def windows_per_step(self) -> int:
        return self.batch_size * self.accumulation_steps

    @property
    def shape(self) -> dict[str, int]:
        """The model's sizes, as far as they were given."""
        sizes = {name: getattr(self, name) for name in ("seq_len", "d_model", "n_layers", "n_heads")}
        return {name: size for name, size in sizes.items() if size is not None}

    @property
    def schedule(self) -> dict[str, Any]:
        """The arguments of `learning_rate`."""
        warmup_steps = self.steps // 20 if self.warmup_steps is None else self.warmup_steps
        floor = self.lr / 10 if self.min_lr is None else self.min_lr
        return {"steps": self.steps, "warmup_steps": warmup_steps, "peak": self.lr, "floor": floor}

    def settings(self, data_fingerprint: str) -> dict[str, Any]:
        """What a resumed run must keep, under the names by which the user knows it."""
        names = ("steps", "min_mask_frac", "lr", "min_lr", "warmup_steps", "weight_decay", "grad_clip", "dropout")
        return {self.spell(name): getattr(self, name) for name in (*names, "seed", *self.shape)} | {
            "--init-from": self.init_from and Path(self.init_from).as_posix(),
            "--batch-size x --accumulation-steps": self.windows_per_step,
            "--eval-iters": self.eval_iters,  # another sample of windows would not compare with the best so far
            "the data's fingerprint": data_fingerprint,
        }
