"""The flags that say which data to read, and how to cut and split it."""

from dataclasses import dataclass

from xihe.base.errors import UserError
from xihe.base.flags import REQUIRED, Flags, option


@dataclass(kw_only=True)
class DataOptions(Flags):
    data_path: list[str] = option(REQUIRED, "data files or folders, spaced or with commas", positional=True)
    skip_bad_rows: bool = option(False, "skip and count unreadable rows instead of stopping")


@dataclass(kw_only=True)
class SplitOptions(DataOptions):
    max_seq_len: int = option(512, "tokens per sample", at_least=1, at_most=32768)
    data_weights: str | None = option(None, "how often each --data_path is seen in an epoch, such as 1,0.2 or 1,5")
    val_ratio: float | None = option(None, "share to hold out; 0 for none (default: about 1%)", at_least=0, below=1)
    val_path: list[str] | None = option(None, "validate on these files instead")
    seed: int = option(42, "for initial weights, data order and dropout", at_least=0, below=2**63)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.val_path and self.val_ratio is not None:
            raise UserError("give --val_path or --val_ratio, not both")
