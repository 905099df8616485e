"""The flags that all stages share."""

from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from xihe.checkpoint import ModelOptions
from xihe.cli import option
from xihe.data.options import DataOptions
from xihe.devices import DEVICE_HELP, DType
from xihe.errors import UserError
from xihe.training.trackers import TrackerName

# These do not change what is learned, or are compared by content instead, so a resumed run may change them.
_FREE = {
    *("save_dir", "model_name", "data_path", "val_path", "val_ratio", "skip_bad_rows", "tokenizer_path", "init_from"),
    *("batch_size", "accumulation_steps", "device", "compile", "gradient_checkpointing", "num_workers"),
    *("log_interval", "save_interval", "eval_interval", "report_to", "restart", "dry_run", "parallel"),
    *(
        "data_weights",
        "student_name",
        "teacher_name",
        "teacher_role",
        "teacher_path",
        "peft_method",
        "adapter_name",
        "adapter_path",
    ),
}


@dataclass(kw_only=True)
class RunOptions(DataOptions):
    """What the Hugging Face routes take too."""

    restart: bool = option(False, "begin afresh instead of resuming an interrupted run")

    max_seq_len: int = option(512, "tokens per sample", at_least=1, at_most=32768)
    data_weights: str | None = option(None, "how often each --data_path is seen in an epoch, such as 1,0.2 or 1,5")
    val_ratio: float | None = option(None, "share to hold out; 0 for none (default: about 1%)", at_least=0, below=1)
    val_path: list[str] | None = option(None, "validate on these files instead")

    epochs: int = option(1, "passes over the data", at_least=1)
    max_steps: int | None = option(None, "make exactly this many updates, whatever --epochs says", at_least=1)
    batch_size: int = option(8, "samples per batch, on each rank", at_least=1)
    accumulation_steps: int = option(1, "batches per update", at_least=1)
    learning_rate: float = option(1e-3, "the peak rate", above=0)
    schedule: Literal["wsd", "cosine"] = option("wsd", "wsd is warm-up, hold, then linear decay")
    warmup_ratio: float = option(0.02, "share of the updates spent warming up", at_least=0, at_most=1)
    grad_clip: float = option(1.0, "largest gradient norm", above=0)
    seed: int = option(42, "for initial weights, data order and dropout", at_least=0, below=2**63)

    device: str = option("auto", DEVICE_HELP)
    dtype: DType = option("auto", "precision of matrix products; auto is bfloat16 wherever that is faster")
    gradient_checkpointing: bool = option(False, "recompute activations to save memory")

    log_interval: int = option(10, "batches between log lines", at_least=1)
    save_interval: int = option(500, "batches between saves", at_least=1)
    eval_interval: int | None = option(None, "batches between validations (default: up to 10 a run)", at_least=1)
    report_to: TrackerName | None = option(None, "also send what is logged to this tracker")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.val_path and self.val_ratio is not None:
            raise UserError("give --val_path or --val_ratio, not both")
        if (tracker := self.report_to) and not find_spec(tracker):
            raise UserError(f"--report_to needs {tracker}. Install it with: python -m pip install {tracker}")

    def learning_settings(self) -> dict[str, Any]:
        return {f"--{name}": value for name, value in asdict(self).items() if name not in _FREE}


@dataclass(kw_only=True)
class TrainOptions(RunOptions, ModelOptions):
    tokenizer_path: Path | None = option(None, "a tokenizer.json or its folder (default: built in, or the model's own)")
    optimizer: Literal["muon", "adamw"] = option("muon", "muon is for hidden matrices; AdamW trains the rest")
    embedding_lr_scale: float = option(15.0, "with muon, the embeddings' multiple of that rate at width 256", above=0)
    weight_decay: float = option(0.1, "on hidden matrices only", at_least=0)
    aux_loss_alpha: float = option(0.01, "weight of the MoE balance loss", at_least=0)
    dropout: float = option(0.0, "on each block's two outputs", at_least=0, below=1)
    rope_theta: float | None = option(None, "RoPE base (default: 1e6, or the starting role's)", above=1)
    compile: Literal["auto", "on", "off"] = option("auto", "auto compiles when the run is long enough to repay it")
    parallel: Literal["ddp", "fsdp"] = option(
        "ddp", "under torchrun: ddp copies the model to each rank, fsdp slices it"
    )
    dry_run: bool = option(False, "time a few updates, print the peak memory and the expected time, and save nothing")
    num_workers: int = option(0, "threads that prepare batches ahead", at_least=0, at_most=64)


@dataclass(kw_only=True)
class FinetuneOptions(TrainOptions):
    init_from: str = option("Base", "role to start from")


@dataclass(kw_only=True)
class AdapterOptions(FinetuneOptions):
    init_from: str = option("Instruct", "role to adapt; it stays as it is")
    optimizer: Literal["muon", "adamw"] = option("adamw", "an adapter has no hidden matrices, so both mean AdamW")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.parallel == "fsdp":
            raise UserError(
                "--parallel fsdp is for stages that train all weights. An adapter's state is small: use ddp"
            )
