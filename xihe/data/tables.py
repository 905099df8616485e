"""The rows of CSV, Excel and Parquet files, with their values as they were typed."""

import csv
import datetime
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

from xihe.base.errors import UserError
from xihe.data.records import BadRow, Row
from xihe.data.values import MAX_ROW_CHARS

IsHeader = Callable[[Collection[str]], bool]
Cells = tuple[str, list[Any]]  # where, and what: text, or a BadRow to raise if that cell is ever used
HEADER_ROWS = 30  # a title and notes may stand above the header
MAX_UNPACKED_BYTES = 1 << 30


class NoHeader(Exception):
    """Carries the cells of the row that looks most like one."""


def _names(cells: list[Any]) -> list[str]:
    return [str(cell).strip(' \t\n\xa0\ufeff":：').lower() for cell in cells]


def _find_header(lines: Iterator[Cells], is_header: IsHeader) -> list[Any]:
    widest: list[str] = []
    for _, cells in islice(lines, HEADER_ROWS):
        if is_header(_names(cells)):
            return cells
        widest = max(widest, [str(cell)[:30] for cell in cells if cell], key=len)
    raise NoHeader(*widest)


def _under_header(lines: Iterator[Cells], is_header: IsHeader) -> Iterator[Row]:
    names = _names(_find_header(lines, is_header))
    twice = next((name for name in names if name and names.count(name) > 1), None)
    for place, cells in lines:
        if (
            not any(str(cell).strip() for cell in cells) or _names(cells) == names
        ):  # blank, or the header again where files were joined
            continue
        if twice:
            yield Row(place, problem=f"the header names the column {twice!r} twice")
        elif any(str(cell).strip() for cell in cells[len(names) :]):
            yield Row(place, problem="the row has more cells than the header. Is a separator inside a value unquoted?")
        else:
            yield Row(place, {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name})


def _csv_lines(text: TextIO, path: Path, **dialect: Any) -> Iterator[Cells]:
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


def csv_rows(text: TextIO, path: Path, is_header: IsHeader) -> Iterator[Row]:
    """Use the separator that gives a known header; if several do, the one that gives most columns."""
    csv.field_size_limit(MAX_ROW_CHARS)
    headers, misses = {}, []
    for separator in "\t,;|" if ".tsv" in path.name.lower() else ",\t;|":
        try:
            headers[separator] = _find_header(_csv_lines(text, path, delimiter=separator), is_header)
        except NoHeader as miss:
            misses.append(miss.args)
    if not headers:
        raise NoHeader(*max(misses, key=len))
    separator, header = max(headers.items(), key=lambda found: len(found[1]))
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # typed by hand, as "a, b"
    lines = _csv_lines(text, path, delimiter=separator, skipinitialspace=spaced, strict=True)
    yield from _under_header(lines, is_header)


def _as_shown(cell: Any) -> Any:
    """A spreadsheet keeps 3.10 as 3.1 with a format, 007 as 7, and 50% as 0.5."""
    value = cell.value
    if cell.data_type == "e":
        return BadRow(f"cell {cell.coordinate} holds the error {value}")
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "")  # how a carriage return is stored
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.date | datetime.time):
        text = str(value).removesuffix(" 00:00:00")
        return text.removesuffix(":00") if ":" in text and "s" not in cell.number_format.lower() else text
    style = re.sub(r"_.|\\ ", "", cell.number_format.partition(";")[0])
    if isinstance(value, int | float) and style in ("General", "@"):
        return f"{value:.15g}"
    if isinstance(value, int | float) and (plain := re.fullmatch(r"(#,##)?(0+)(\.0+)?(%?)", style)):
        commas, digits, decimals, percent = plain.groups("")
        places = Decimal("1" + decimals)
        shown = (Decimal(f"{value:.15g}") * (100 if percent else 1)).quantize(places, ROUND_HALF_UP, Context(prec=400))
        return f"{shown:0{len(digits + decimals)}{',' * bool(commas)}f}{percent}"
    return BadRow(f"cell {cell.coordinate} is shown as {cell.number_format!r}, which is not read. Format it as text")


def excel_rows(path: Path, is_header: IsHeader) -> Iterator[Row]:
    """Every visible sheet that has a header. Formulas give their saved results."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GB. Save it as CSV")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            sheets, misses = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"], {}
            for sheet in sheets:
                sheet.reset_dimensions()  # some writers state too small a size, which would cut the table short
                lines = ((f"sheet {sheet.title}, row {n}", list(map(_as_shown, row))) for n, row in enumerate(sheet, 1))
                try:
                    yield from _under_header(lines, is_header)
                except NoHeader as miss:
                    misses[sheet.title] = miss.args
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError, zlib.error) as error:
        raise UserError(f"{path} is damaged, or has a password ({error}). Save it again from the spreadsheet") from None
    if len(misses) == len(sheets):
        raise NoHeader(*max(misses.values(), key=len, default=()))
    for title, cells in misses.items():
        if len(cells) > 1:  # a single column is notes, but this looks like data
            problem = f"no known header among {', '.join(cells[:9])}. Rename its columns, or hide the sheet"
            yield Row(f"sheet {title}", problem=problem)


def parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
            yield from (Row(f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged, or is not a Parquet file ({error})") from None
