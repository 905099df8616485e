"""Reading the layouts that only evaluation knows: multiple choice, and prompts without answers."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from xihe.data.formats import UnknownColumns, read_rows
from xihe.data.reader import Skipped, parse_rows
from xihe.errors import UserError
from xihe.evaluation.task import Entry

RecordT = TypeVar("RecordT")
Layouts = Iterable[Sequence[str]]  # the columns that each must have


def find_layout(path: Path, layouts: Layouts) -> tuple[Sequence[str], set[str]]:
    """The first of the layouts that the file's opening rows have, and all their keys. Both are empty for none."""
    for columns in layouts:
        with suppress(UnknownColumns):
            rows = [row.value for row in islice(read_rows(path, columns), 10) if isinstance(row.value, dict)]
            if set(columns) <= (keys := {key.strip().lower() for row in rows for key in row}):
                return columns, keys
    return (), set()


def read_entry(entry: Entry, layouts: Layouts, parse: Callable[[Any], RecordT]) -> tuple[list[RecordT], int]:
    """Every row of an entry's files, and how many bad ones were skipped."""
    records: list[RecordT] = []
    bad = 0
    for path in entry.files:
        rows, skipped = read_rows(path, find_layout(path, layouts)[0]), Skipped()
        records += parse_rows(path, rows, parse, skipped if entry.options.skip_bad_rows else None)
        skipped.report(path)
        bad += skipped.count
    return records, bad


def count_fitting(entry: Entry, kind: str, rows: int, fitting: int, skipped: int) -> dict[str, Any]:
    if not rows:
        raise UserError(f"{entry.path} holds no usable rows")
    if not fitting:
        raise UserError(f"{entry.path}: no row fits --max_seq_len {entry.max_seq_len}. Raise it")
    counts = {"rows": rows, "samples": fitting, "truncated": 0, "dropped": rows - fitting, "skipped": skipped}
    return {"kind": kind, **counts}
