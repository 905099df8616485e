"""The flags that all stages share."""

from dataclasses import asdict, dataclass, fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from xihe.base.devices import DEVICE_HELP, DType, choose_device
from xihe.base.errors import UserError
from xihe.base.flags import option, option_by_origin
from xihe.data.options import SplitOptions
from xihe.store.checkpoint import Checkpoint
from xihe.store.find import ModelOptions
from xihe.training.trackers import TrackerName

EMBEDDING_HELP = "with muon, the embeddings' multiple of the learning rate at width 256"


@dataclass(kw_only=True)
class RunOptions(SplitOptions):
    """What the Hugging Face routes take too."""

    # These do not change what is learned, or are compared by content instead. A stage adds those of its own.
    may_change_on_resume: ClassVar[frozenset[str]] = frozenset(
        {
            *("save_dir", "model_name", "data_path", "data_weights", "val_path", "val_ratio", "skip_bad_rows"),
            *("tokenizer_path", "init_from", "batch_size", "accumulation_steps", "device", "compile", "parallel"),
            *("gradient_checkpointing", "num_workers", "log_interval", "save_interval", "eval_interval", "report_to"),
            *("restart", "dry_run", "question_fields", "answer_field"),
        }
    )

    restart: bool = option(False, "start over instead of resuming an interrupted run")

    epochs: int | None = option(None, "passes over the data (default: 1)", at_least=1)
    max_steps: int | None = option(None, "make exactly this many updates, whatever --epochs says", at_least=1)
    batch_size: int = option(8, "samples per batch, on each rank", at_least=1)
    accumulation_steps: int = option(1, "batches per update", at_least=1)
    learning_rate: float = option(1e-3, "peak learning rate", above=0)
    schedule: Literal["wsd", "cosine"] = option("wsd", "wsd is warm-up, hold, then linear decay")
    warmup_ratio: float = option(0.02, "share of the updates spent warming up", at_least=0, at_most=1)
    grad_clip: float = option(1.0, "largest gradient norm", above=0)

    device: str = option("auto", DEVICE_HELP)
    dtype: DType = option("auto", "precision of matrix multiplications; auto is bfloat16 wherever that is faster")
    gradient_checkpointing: bool = option(False, "recompute activations to save memory")

    log_interval: int = option(10, "batches between log lines", at_least=1)
    save_interval: int = option(500, "batches between saves", at_least=1)
    eval_interval: int | None = option(None, "batches between validations (default: up to 10 a run)", at_least=1)
    report_to: TrackerName | None = option(None, "also send what is logged to this tracker")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (tracker := self.report_to) and not find_spec(tracker):
            raise UserError(f"--report_to needs {tracker}. Install it with: python -m pip install {tracker}")

    def resume_settings(self) -> dict[str, Any]:
        """The flags that a resumed run must have unchanged."""
        flags = asdict(self) | {"epochs": self.epochs or 1}
        return {f"--{name}": value for name, value in flags.items() if name not in self.may_change_on_resume}


@dataclass(kw_only=True)
class TrainOptions(RunOptions, ModelOptions):
    minutes: float | None = option(
        None, "make as many updates as fit in this time; --epochs and --max_steps are then limits", above=0, at_most=1e6
    )
    tokenizer_path: Path | None = option(None, "a tokenizer.json or its folder (default: built in, or the model's own)")
    optimizer: Literal["muon", "adamw"] = option("muon", "muon is for hidden matrices; AdamW trains the rest")
    embedding_lr_scale: float = option(15.0, EMBEDDING_HELP, above=0)
    weight_decay: float = option(0.1, "of hidden matrices", at_least=0)
    embedding_decay: float = option(0.0, "the same for the embeddings, and an untied head", at_least=0)
    aux_loss_alpha: float = option(0.01, "weight of the MoE balance loss", at_least=0)
    dropout: float = option(0.0, "on each block's two outputs", at_least=0, below=1)
    rope_theta: float | None = option(None, "RoPE base (default: 1e6, or the starting role's)", above=1)
    compile: Literal["auto", "on", "off"] = option("auto", "auto compiles when the run is long enough to repay it")
    parallel: Literal["ddp", "fsdp"] = option(
        "ddp", "under torchrun: ddp copies the model to each rank, fsdp shards it"
    )
    dry_run: bool = option(False, "time a few updates, print the peak memory and the expected time, and save nothing")
    num_workers: int = option(0, "threads that prepare batches ahead", at_least=0, at_most=64)

    def tunes_allocator(self) -> bool:
        return choose_device(self.device).type == "cpu"


@dataclass(kw_only=True)
class FinetuneOptions(TrainOptions):
    usual_start: ClassVar[str] = "Base"
    later_start: ClassVar[str | None] = None  # a role that takes its place, if it descends from it

    init_from: str = option("", "role to start from (default: Base, or else the imported weights)")
    optimizer: Literal["muon", "adamw"] = option_by_origin("muon", "adamw", "muon is for hidden matrices")
    embedding_lr_scale: float = option_by_origin(15.0, 1.0, EMBEDDING_HELP, above=0)

    def with_defaults_for(self, start: Checkpoint) -> Self:
        """A learning rate that suits a small new model would wreck a well-trained one."""
        origin = int(start.is_pretrained())
        unset = [flag for flag in fields(self) if "by_origin" in flag.metadata and getattr(self, flag.name) is None]
        return replace(self, **{flag.name: flag.metadata["by_origin"][origin] for flag in unset})
