"""The flags of eval_model.py."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from xihe.cli import option
from xihe.devices import DEVICE_HELP
from xihe.errors import UserError
from xihe.inference.sampling import GreedyByDefault
from xihe.selection import RoleOptions


@dataclass(kw_only=True)
class EvalOptions(GreedyByDefault, RoleOptions):
    compare: list[str] | None = option(None, "roles and adapters to put side by side, such as Base,CPT,LoRA-Poems")
    reference: str | None = option(None, "on pairs, also score what was gained since this role, as DPO does")

    data_path: list[str] | None = option(None, "files or folders, each scored on its own", positional=True)
    prompts: list[str] | None = option(None, "answer these: a text file with one a line, or the questions of chats")
    skip_bad_rows: bool = option(False, "skip and count unreadable rows instead of stopping")
    max_seq_len: int | None = option(
        None, "tokens per sample (default: the shortest trained length; 1024 for pairs)", at_least=1, at_most=32768
    )
    choice_style: Literal["text", "letter"] = option("text", "score each option's own text, or list them and score A-D")

    max_new_tokens: int = option(128, "longest answer", at_least=1, at_most=32768)
    seed: int | None = option(0, "for sampling; every model and prompt starts from it", at_least=0, below=2**63)

    batch_size: int = option(8, "samples per batch; the result does not depend on it", at_least=1)
    device: str = option("auto", DEVICE_HELP)
    json: bool = option(False, "print one JSON object instead of the table")
    report: Path | None = option(None, "also write one self-contained HTML page here")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data_path and not self.prompts:
            raise UserError("--data_path or --prompts is required: name the files to evaluate on")
