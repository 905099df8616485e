"""The record reader that every command shares. For JSON it needs the standard library alone."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.data.fields import NO_FIELDS, Fields
from xihe.data.formats import Layouts, find_layout, read_rows
from xihe.data.nested import split_rows
from xihe.data.records import BadRow, Chat, Document, Note, Row
from xihe.data.values import Tracked, named, unused_note

RecordT = TypeVar("RecordT")


@dataclass
class Skipped:
    """The bad rows that --skip_bad_rows passed over."""

    count: int = 0
    examples: list[str] = field(default_factory=list)  # the first few, as "line N: cause"

    def report(self, path: Path) -> None:
        if self.count:
            log("\n  ".join([f"{path}: skipped {self.count:,} bad row(s), starting with", *self.examples]))


@dataclass
class LeftOut:
    """What the good rows hold that is not trained on."""

    keys: dict[str, None] = field(default_factory=dict)  # a set that keeps its order
    in_documents: bool = False
    context_answers: int = 0

    def add(self, row: Any, record: Any) -> None:
        for key in row.unused() if isinstance(row, Tracked) else ():
            self.keys[key] = None
            self.in_documents = isinstance(record, Document) and "text" in row
        if isinstance(record, Chat):
            self.context_answers += sum(turn.context_only for turn in record.turns)

    def report(self, note: Note) -> None:
        if self.keys:
            labels = [key for key in self.keys if not key.endswith(("id", "idx", "url"))]
            flags = f"--question_fields text --answer_field {labels[0] if len(labels) == 1 else 'FIELD'}"
            hint = f". For chats instead of documents, give {flags}" if self.in_documents and labels else ""
            note(unused_note(list(self.keys)) + hint)
        if self.context_answers:
            note(f"{self.context_answers:,} answer(s) are marked as not to be trained on, and are only context")


def bad_row_error(path: Path, problem: str) -> UserError:
    return UserError(f"{path}, {problem}\nFix the row, or pass --skip_bad_rows to leave such rows out.")


def read_records(
    path: Path,
    parse: Callable[[Any], RecordT],
    skipped: Skipped | None = None,
    layouts: Layouts = (),
    fields: Fields = NO_FIELDS,
    note: Note | None = None,
) -> Iterator[RecordT]:
    """Parse each row of a file. A bad row is an error, or is counted in `skipped` when that is given.

    `layouts` are further sets of columns that a table's header may have. `note` is told what was left out.
    """
    note = note or logged(path)
    if fields.are_in(path):
        rows = read_rows(path, fields.columns, note)
        return parse_rows(path, rows, lambda row: parse(fields.apply(row)), skipped, note)
    return parse_rows(path, read_rows(path, find_layout(path, layouts)[0], note), parse, skipped, note)


def logged(path: Path) -> Note:
    return lambda text: log(f"{path}: {text}")


def parse_rows(
    path: Path, rows: Iterable[Row], parse: Callable[[Any], RecordT], skipped: Skipped | None, note: Note
) -> Iterator[RecordT]:
    """When the rows end, or the caller has enough, `note` is told which of their keys `parse` never took."""
    left_out = LeftOut()
    with suppress(GeneratorExit):
        for place, value, problem in split_rows(rows):
            try:
                if problem:
                    raise BadRow(problem)
                row = named(value) if isinstance(value, dict) else value
                record = parse(row)
            except BadRow as error:
                if skipped is None:
                    raise bad_row_error(path, f"{place}: {error}") from None
                skipped.count += 1
                if len(skipped.examples) < 3:
                    skipped.examples.append(f"{place}: {error}")
            else:
                left_out.add(row, record)
                yield record
    left_out.report(note)
