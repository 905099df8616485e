"""A table's header and the rows under it, and the CSV and Parquet files that hold them. Values stay as typed."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

from xihe.base.errors import UserError
from xihe.data.records import Note, Row
from xihe.data.values import MAX_ROW_CHARS

IsHeader = Callable[[Collection[str]], bool]
Cells = tuple[str, list[Any]]  # where, and what: text, or a BadRow to raise if that cell is ever used
HEADER_ROWS = 30  # a title and notes may stand above the header
_HEAD_CHARS = 1 << 20
_QUOTED = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')


class NoHeader(Exception):
    """Carries the cells of the row that looks most like one."""


def as_names(cells: list[Any]) -> list[str]:
    return [str(cell).strip(' \t\n\xa0\ufeff":：').lower() for cell in cells]


def _width(names: list[str]) -> int:
    return sum(map(bool, names))


def _looks_like_data(rows: list[list[str]], at: int, is_header: IsHeader) -> bool:
    """A value may happen to be a known name, as in `1,text,Prime the pump.` A real header may show one sign or two."""
    names, above = rows[at], rows[:at]
    # The columns without which this would be no header.
    keys = [n for n, name in enumerate(names) if name and not is_header([other for other in names if other != name])]
    is_under_row = at > 0 and _width(above[-1]) > 0
    words = [n for n in keys if len(names[n]) > 1]  # a column A may well hold the value A
    repeats = sum(row != names and row[n : n + 1] == [names[n]] for row in rows[at + 1 :] for n in words)
    signs = [
        len(keys) == 1,  # one word is all that is known
        any(re.fullmatch(r"[-+]?\d[\d.,:/-]*", name) for name in names),  # a number
        any(len(name) > 40 or name.endswith(tuple(".?!。？！")) for name in names),  # a sentence
        min(repeats, 2),  # the word is also a value further down its column
        # A title is one cell. A wider row may be the real header, with names that are not known.
        (1 + is_under_row) * (any(_width(row) > 1 for row in above) or (_width(names) == 1 and at > 1)),
    ]
    return sum(signs) >= 3


def _find_header(head: list[Cells], is_header: IsHeader) -> int:
    rows = [as_names(cells) for _, cells in head]
    for at, names in enumerate(rows[:HEADER_ROWS]):
        if is_header(names):
            if not _looks_like_data(rows, at, is_header):
                return at
            if any(_width(row) > 1 for row in rows[:at]):
                head = head[:at]  # the real header is among these
            break
    raise NoHeader(*max(([str(cell)[:30] for cell in cells if cell] for _, cells in head), key=len, default=()))


def split_header(lines: Iterator[Cells], is_header: IsHeader, note: Note) -> tuple[Cells, Iterator[Cells]]:
    """The header, and the lines under it."""
    head = list(islice(lines, 2 * HEADER_ROWS))
    at = _find_header(head, is_header)
    if titles := sum(any(as_names(cells)) for _, cells in head[:at]):
        note(f"left out {titles} row(s) above the header in {head[at][0]}")
    return head[at], chain(head[at + 1 :], lines)


def _column_letters(at: int) -> str:
    return _column_letters(at // 26 - 1) + chr(ord("A") + at % 26) if at >= 0 else ""


def named_rows(header: Cells, lines: Iterator[Cells], note: Note, has_separators: bool = True) -> Iterator[Row]:
    names = as_names(header[1])
    unnamed: set[int] = set()
    twice = next((name for name in names if name and names.count(name) > 1), None)
    for place, cells in lines:
        if not any(str(cell).strip() for cell in cells) or as_names(cells[: len(names)]) == names:
            continue  # blank, or the header again where files were joined
        if twice:
            yield Row(place, problem=f"the header names the column {twice!r} twice")
        elif has_separators and any(str(cell).strip() for cell in cells[len(names) :]):
            yield Row(place, problem="the row has more cells than the header. Is a separator inside a value unquoted?")
        else:
            pairs = list(zip_longest(names, cells, fillvalue=""))
            unnamed.update(at for at, (name, cell) in enumerate(pairs) if not name and str(cell).strip())
            if any(name and str(cell).strip() for name, cell in pairs):  # or it holds only a note beside the table
                yield Row(place, {name: cell for name, cell in pairs if name})
    if letters := ", ".join(map(_column_letters, sorted(unnamed))):
        note(f"not using the column(s) {letters}, with no name in the header ({header[0]})")


def _csv_lines(text: TextIO, path: Path, **dialect: Any) -> Iterator[Cells]:
    csv.field_size_limit(MAX_ROW_CHARS)
    text.seek(0)
    reader, line = csv.reader(text, **dialect), 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: a quote is unclosed or undoubled, or a value is too long ({error})"
        ) from None


def _head(text: TextIO, path: Path, separator: str) -> list[Cells]:
    text.seek(0)
    return list(islice(_csv_lines(io.StringIO(text.read(_HEAD_CHARS)), path, delimiter=separator), 2 * HEADER_ROWS))


def _quotes_are_text(text: TextIO, path: Path, header: list[str]) -> bool:
    """Excel and pandas quote a tab-separated value as in CSV, when they must. Most other programs never do."""
    unclosed = ragged = stray = doubled = needless = in_table = False
    for _, cells in _csv_lines(text, path, delimiter="\t", quoting=csv.QUOTE_NONE):
        opened = [cell for cell in cells if cell.startswith('"')]
        if not in_table:
            if (in_table := as_names(cells) == as_names(header)) and opened:
                return False  # every value is quoted
            continue
        for cell in opened:
            if not (quoted := _QUOTED.match(cell)):
                unclosed = True
            elif quoted.end() < len(cell):  # "Stop," she said.
                stray = True
            else:
                doubled, needless = doubled or '""' in cell, needless or "," not in cell
        ragged |= unclosed and any(cells) and (len(cells) != len(header) or len(header) == 1 or not cells[0])
        if ragged:
            return False  # a quoted value holds line breaks or tabs
    return unclosed or stray or (needless and not doubled)


def csv_rows(text: TextIO, path: Path, is_header: IsHeader, note: Note) -> Iterator[Row]:
    """Use the separator that gives a known header; if several do, the one that gives most columns."""
    headers, misses = {}, []
    for separator in ",\t;|" if ".csv" in path.name.lower() else "\t,;|":
        try:
            head = _head(text, path, separator)
            headers[separator] = head[_find_header(head, is_header)][1]
        except NoHeader as miss:
            misses.append(miss.args)
    if not headers:
        raise NoHeader(*max(misses, key=len))
    separator, header = max(headers.items(), key=lambda found: len(found[1]))
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # typed by hand, as "a, b"
    quoting = csv.QUOTE_NONE if separator == "\t" and _quotes_are_text(text, path, header) else csv.QUOTE_MINIMAL
    lines = _csv_lines(text, path, delimiter=separator, skipinitialspace=spaced, quoting=quoting, strict=True)
    yield from named_rows(*split_header(lines, is_header, note), note)


def is_tab_separated(text: TextIO, path: Path, is_header: IsHeader) -> bool:
    """Whether a .txt file is a table with a known header, as Excel saves "Unicode Text", and not prose that has one."""
    head = _head(text, path, "\t")
    text.seek(0)
    try:
        at = _find_header(head, is_header)
    except NoHeader:
        return False
    return len(head[at][1]) > 1 and sum(len(cells) == 1 for _, cells in head) <= 1 + len(head) // 10


def parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
            yield from (Row(f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged, or is not a Parquet file ({error})") from None
