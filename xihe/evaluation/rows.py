"""Reading the layouts that only evaluation knows: multiple choice, and prompts without answers."""

from collections.abc import Callable
from typing import Any, TypeVar

from xihe.data.formats import Layouts
from xihe.data.reader import Skipped, read_records
from xihe.errors import UserError
from xihe.evaluation.task import Entry

RecordT = TypeVar("RecordT")


def read_entry(entry: Entry, layouts: Layouts, parse: Callable[[Any], RecordT]) -> tuple[list[RecordT], int]:
    """Every row of an entry's files, and how many bad ones were skipped."""
    records: list[RecordT] = []
    bad = 0
    for path in entry.files:
        skipped = Skipped()
        records += read_records(path, parse, skipped if entry.options.skip_bad_rows else None, layouts)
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
