"""The flags that say which data to read, and how to cut and split it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from xihe.base.errors import UserError
from xihe.base.flags import REQUIRED, Flags, option
from xihe.data.fields import Fields, field_names
from xihe.data.sources import find_files


@dataclass(kw_only=True)
class ReadOptions(Flags):
    needs_answers: ClassVar[bool] = True

    question_fields: str = option("", "for a table of chats: the question's column, or several with commas")
    answer_field: str = option("", "and the answer's column")
    skip_bad_rows: bool = option(False, "skip and count unreadable rows instead of stopping")

    def __post_init__(self) -> None:
        super().__post_init__()
        question, answer = self.fields.question, self.fields.answer
        if len(answer) > 1 or (answer and not question) or (question and not answer and self.needs_answers):
            raise UserError(f"give {self.spell('question_fields')} together with one {self.spell('answer_field')}")
        if set(question) & set(answer):
            raise UserError(f"{answer[0]} cannot be both in the question and the answer")

    @property
    def fields(self) -> Fields:
        return Fields(field_names(self.question_fields), field_names(self.answer_field))

    def check_fields(self, paths: Sequence[str]) -> None:
        """For a command that finds its files later. With no fields named, no folder needs to be walked now."""
        if self.fields.columns:
            self.find_files(paths)

    def find_files(self, paths: Sequence[str]) -> list[Path]:
        self.fields.require_in_one_of(files := find_files(paths, self.fields))
        return files


@dataclass(kw_only=True)
class DataOptions(ReadOptions):
    data_path: list[str] = option(REQUIRED, "data files or folders, spaced or with commas", positional=True)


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
