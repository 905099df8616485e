"""Chats from a table with its own column names, as --question_fields and --answer_field give them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.data.formats import UnknownColumns, find_layout, read_rows
from xihe.data.messages import are_messages
from xihe.data.nested import has_spans, span_answer
from xihe.data.records import EmptyText
from xihe.data.values import Tracked, as_json_text, as_text, named


def field_names(typed: str) -> tuple[str, ...]:
    return tuple(filter(None, (name.strip(" :：").lower() for name in typed.replace("，", ",").split(","))))


def field_value(row: Tracked, names: Sequence[str]) -> Any:
    """The named fields, one on each line. Messages stay messages, and any other object or list becomes JSON text."""
    texts = []
    for name in names:
        value = span_answer(row) if name == "answers" and has_spans(row) else row.get(name, "")
        if not isinstance(value, list | dict):
            texts.append(as_text(value, name))
        elif len(names) == 1 and are_messages(value):
            return value
        else:
            texts.append(as_json_text(value, name))
    return "\n".join(text for text in texts if text.strip())


@dataclass(frozen=True)
class Fields:
    """They apply to each file that has them all. Other files are read by their own layout, so the two can be mixed."""

    question: tuple[str, ...] = ()
    answer: tuple[str, ...] = ()  # one name, or none where only questions are needed

    @property
    def columns(self) -> tuple[str, ...]:
        return self.question + self.answer

    def are_in(self, path: Path) -> bool:
        return bool(self.columns and find_layout(path, [self.columns])[0])

    def require_in_one_of(self, files: Sequence[Path]) -> None:
        """A misspelt name must not leave the files to be read in some other way."""
        if not self.columns:
            return
        keys = {path: find_layout(path, [self.columns])[1] for path in files}
        if any(keys.values()):
            for path, found in keys.items():
                if not found:
                    log(f"{path} lacks one of the fields {', '.join(self.columns)}, and is read by its own layout")
            return
        try:
            first = next(read_rows(files[0], self.columns), None)
        except UnknownColumns as error:
            raise UserError(str(error)) from None
        real = ", ".join(first.value) if first and isinstance(first.value, dict) else "none"
        raise UserError(f"no data file has the fields {', '.join(self.columns)}. Those of {files[0]} are: {real}")

    def apply(self, value: Any) -> Tracked:
        """The row as a question and an answer. Other columns are not used, whatever they are called."""
        row = named(value)
        parts = {"question": self.question, "answer": self.answer}
        mapped = {key: field_value(row, names) for key, names in parts.items() if names}
        if empty := next((key for key, value in mapped.items() if not value), None):
            raise EmptyText(f"the {empty} ({', '.join(parts[empty])}) is empty or missing")
        return row.nested(mapped, "")


NO_FIELDS = Fields()
