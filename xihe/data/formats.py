"""Which reader a data file goes to."""

import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from xihe.base.errors import UserError
from xihe.data.excel import excel_rows
from xihe.data.jsonfile import json_rows
from xihe.data.layouts import EXPECTED, RENAME, is_layout
from xihe.data.records import Note, Row
from xihe.data.tables import IsHeader, NoHeader, csv_rows, is_tab_separated, parquet_rows
from xihe.data.textfile import open_text, text_rows

Layouts = Iterable[Sequence[str]]  # the columns that each must have
_SUFFIXES = {
    "json": (".jsonl", ".json", ".ndjson"),
    "parquet": (".parquet",),
    "csv": (".csv", ".tsv"),
    "excel": (".xlsx", ".xlsm"),
    "text": (".txt", ".md"),
    "old table": (".xls", ".ods", ".numbers"),
    "document": (".pdf", ".docx", ".doc", ".pptx", ".epub", ".html", ".htm", ".png", ".jpg", ".jpeg"),
}


class UnknownColumns(UserError):
    """A table whose header was not found."""


def format_of(path: Path) -> str | None:
    name = path.name.lower().removesuffix(".gz")
    return next((form for form, suffixes in _SUFFIXES.items() if name.endswith(suffixes)), None)


def read_rows(path: Path, columns: Sequence[str] = (), note: Note = lambda _: None) -> Iterator[Row]:
    """A table's header is the row with these `columns`, or by default with those of any layout.

    `note` is told what was left out, such as hidden rows, and which encoding was guessed.
    """
    try:
        yield from _rows(path, (lambda names: set(columns) <= set(names)) if columns else is_layout, note)
    except NoHeader as miss:
        wanted, found = ", ".join(columns) or EXPECTED, ", ".join(miss.args[:20]) or "nothing"
        problem = f"{path} needs a header row that names: {wanted}. Its first rows have: {found}"
        raise UnknownColumns(problem if columns else f"{problem}. {RENAME}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged or cut off ({error}). Copy or download it again") from None
    except UnicodeError as error:
        raise UserError(f"{path} is cut off, or mixes encodings ({error}). Save it as UTF-8") from None


def _rows(path: Path, is_header: IsHeader, note: Note) -> Iterator[Row]:
    match form := format_of(path):
        case "old table":
            raise UserError(f"{path}: {path.suffix} is not read. Save it as .xlsx or .csv")
        case "document":
            raise UserError(f"{path} is a document. Turn it into rows with prepare_text.py first")
        case "excel":
            yield from excel_rows(path, is_header, note)
        case "parquet":
            yield from parquet_rows(path)
        case _:
            with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
                # JSON that was saved as .txt would otherwise be trained on as prose, braces and all.
                is_json = form == "text" and re.match(rb'\W{0,8}?[\s\[]*\{\s*"', raw.peek(64).replace(b"\0", b""))
                if form in ("json", None) or is_json:
                    yield from json_rows(raw, path, note)
                    return
                text = open_text(raw, path)
                if not text.encoding.lower().startswith("utf"):
                    note(f"read as {text.encoding}. If that is wrong, save it as UTF-8")
                if form == "csv" or (".txt" in path.name.lower() and is_tab_separated(text, path, is_header)):
                    yield from csv_rows(text, path, is_header, note)
                else:
                    yield from text_rows(text)


def find_layout(path: Path, layouts: Layouts) -> tuple[Sequence[str], set[str]]:
    """The first of the layouts that the file's opening rows have, and all their keys. Both are empty for none."""
    for columns in layouts:
        with suppress(UnknownColumns):
            rows = [row.value for row in islice(read_rows(path, columns), 10) if isinstance(row.value, dict)]
            if set(columns) <= (keys := {key.strip().lower() for row in rows for key in row}):
                return columns, keys
    return (), set()
