"""Chats from a table with its own column names, as --question_fields and --answer_field give them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xihe.base.errors import UserError
from xihe.data.formats import UnknownColumns, find_layout, read_rows
from xihe.data.messages import is_message
from xihe.data.records import BadRow
from xihe.data.values import as_json_text, as_text, named

_CONTEXT = ("system", "system_prompt", "history", "tools", "held_back")  # these keep their usual meaning


def field_names(typed: str) -> tuple[str, ...]:
    return tuple(filter(None, (name.strip().lower() for name in typed.replace("，", ",").split(","))))


def field_value(row: dict[str, Any], names: Sequence[str]) -> Any:
    """The named fields, one on each line. Messages stay messages, and any other object or list becomes JSON text."""
    texts = []
    for name in names:
        value = row.get(name, "")
        if not isinstance(value, list | dict):
            texts.append(as_text(value, name))
        elif len(names) == 1 and _are_messages(value if isinstance(value, list) else [value]):
            return value
        else:
            texts.append(as_json_text(value, name))
    return "\n".join(text for text in texts if text.strip())


def _are_messages(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict) and is_message(item) for item in items)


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
        if not self.columns or any(map(self.are_in, files)):
            return
        try:
            first = next(read_rows(files[0], self.columns), None)
        except UnknownColumns as error:
            raise UserError(str(error)) from None
        found = ", ".join(first.value) if first and isinstance(first.value, dict) else "none"
        raise UserError(f"no data file has the fields {', '.join(self.columns)}. Those of {files[0]} are: {found}")

    def apply(self, value: Any) -> dict[str, Any]:
        """The row in the layout of a question and an answer."""
        row = named(value)
        if self.answer and self.answer[0] not in row:
            raise BadRow(f'"{self.answer[0]}" is missing or null')
        mapped = {key: row[key] for key in _CONTEXT if key in row and key not in self.columns}
        mapped["question"] = field_value(row, self.question)
        return mapped | ({"answer": field_value(row, self.answer)} if self.answer else {})


NO_FIELDS = Fields()
