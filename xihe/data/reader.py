"""The record reader that every command shares. For JSON it needs the standard library alone."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.data.fields import NO_FIELDS, Fields
from xihe.data.formats import Layouts, find_layout, read_rows
from xihe.data.layouts import split_row
from xihe.data.records import BadRow, Note, Row

RecordT = TypeVar("RecordT")


@dataclass
class Skipped:
    """The bad rows that --skip_bad_rows passed over."""

    count: int = 0
    examples: list[str] = field(default_factory=list)  # the first few, as "line N: cause"

    def report(self, path: Path) -> None:
        if self.count:
            log("\n  ".join([f"{path}: skipped {self.count:,} bad row(s), starting with", *self.examples]))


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
    note = note or (lambda text: log(f"{path}: {text}"))
    if fields.are_in(path):
        return parse_rows(path, read_rows(path, fields.columns, note), lambda row: parse(fields.apply(row)), skipped)
    return parse_rows(path, read_rows(path, find_layout(path, layouts)[0], note), parse, skipped)


def parse_rows(
    path: Path, rows: Iterable[Row], parse: Callable[[Any], RecordT], skipped: Skipped | None
) -> Iterator[RecordT]:
    for place, value, problem in rows:
        try:
            if problem:
                raise BadRow(problem)
            records = [parse(row) for row in split_row(value)]
        except BadRow as error:
            if skipped is None:
                raise bad_row_error(path, f"{place}: {error}") from None
            skipped.count += 1
            if len(skipped.examples) < 3:
                skipped.examples.append(f"{place}: {error}")
        else:
            yield from records
