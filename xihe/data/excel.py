"""An Excel workbook's rows as they look: merged, formatted, and without what is hidden."""

import datetime
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.parsers import expat

from xihe.base.errors import UserError
from xihe.data.numberformat import UnknownFormat, show_number, show_text
from xihe.data.records import BadRow, Note, Row
from xihe.data.tables import Cells, IsHeader, NoHeader, under_header

MAX_UNPACKED_BYTES = 1 << 30
# Formats that a file names by number alone, where openpyxl's table lacks them or differs.
_BUILT_IN = {
    14: "yyyy-mm-dd",  # these two follow the reader's own region, so they have no one look
    22: "yyyy-mm-dd hh:mm",
    44: '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)',
    47: "mm:ss.0",
    # Chinese Excel and WPS
    **dict.fromkeys((27, 36, 50, 52, 57), 'yyyy"年"m"月"'),
    **dict.fromkeys((28, 29, 51, 53, 54, 58), 'm"月"d"日"'),
    30: "m-d-yy",
    31: 'yyyy"年"m"月"d"日"',
    32: 'h"时"mm"分"',
    33: 'h"时"mm"分"ss"秒"',
    **dict.fromkeys((34, 55), '上午/下午h"时"mm"分"'),
    **dict.fromkeys((35, 56), '上午/下午h"时"mm"分"ss"秒"'),
}


class Sheet:
    """openpyxl streams the cells. What is merged or hidden it gives only with the whole sheet in memory."""

    def __init__(self, sheet: Any) -> None:
        self.sheet = sheet
        self.hidden_rows: set[int] = set()
        self.hidden_columns: list[range] = []
        self.merged: dict[int, list[tuple[int, int]]] = defaultdict(list)  # first row: [(column, last row)]
        self.rows_left_out = 0
        self.columns_left_out: set[str] = set()
        self._row = 0
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._read_tag
        with sheet._get_source() as xml:
            parser.ParseFile(xml)

    def _read_tag(self, name: str, attributes: dict[str, str]) -> None:
        is_hidden = attributes.get("hidden") in ("1", "true")
        match name.rpartition(":")[2]:
            case "row":
                self._row = int(attributes.get("r", self._row + 1))
                if is_hidden:
                    self.hidden_rows.add(self._row)
            case "col" if is_hidden:
                self.hidden_columns.append(range(int(attributes["min"]), int(attributes["max"]) + 1))
            case "mergeCell":
                from openpyxl.utils import range_boundaries

                column, first, _, last = range_boundaries(attributes["ref"])
                self.merged[first].append((column, last))

    def _as_shown(self, cell: Any) -> Any:
        value, epoch = cell.value, self.sheet.parent.epoch
        if value is None:
            return ""
        if cell.data_type == "e":
            return BadRow(f"cell {cell.coordinate} holds the error {value}")
        if isinstance(value, bool):
            return str(value).upper()
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
            from openpyxl.utils.datetime import to_excel

            value = to_excel(value, epoch)
        code = _BUILT_IN.get(cell.style_array.numFmtId) or cell.number_format
        try:
            if isinstance(value, str):
                return show_text(value.replace("_x000D_", ""), code)  # which is how a carriage return is stored
            return show_number(value, code, epoch)
        except UnknownFormat:
            return BadRow(f"cell {cell.coordinate} is shown as {code!r}, which is not read. Format it as text")

    def lines(self) -> Iterator[Cells]:
        """A merged cell counts in each row that it spans, in its first column."""
        self.sheet.reset_dimensions()  # some writers state too small a size, which would cut the table short
        spans: dict[int, tuple[int, Any]] = {}  # column: (last row, value)
        previous: list[Any] = []
        for number, row in enumerate(self.sheet, 1):
            cells = list(map(self._as_shown, row))
            for column in (column for hidden in self.hidden_columns for column in hidden[: len(cells)]):
                if column <= len(cells) and cells[column - 1]:
                    self.columns_left_out.add(row[column - 1].column_letter)
                    cells[column - 1] = ""
            spans = {column: span for column, span in spans.items() if span[0] >= number}
            has_own_value = any(cell for column, cell in enumerate(cells, 1) if column not in spans)
            for column, last in self.merged.get(number, ()):
                spans[column] = last, cells[column - 1] if column <= len(cells) else ""
            for column, (_, value) in spans.items():
                cells += [""] * (column - len(cells))
                cells[column - 1] = value
            if number in self.hidden_rows:
                self.rows_left_out += has_own_value
            elif has_own_value or not spans or list(filter(None, cells)) != previous:  # or it is one tall row
                previous = list(filter(None, cells))
                yield f"sheet {self.sheet.title}, row {number}", cells

    def rows(self, is_header: IsHeader, note: Note) -> Iterator[Row]:
        yield from under_header(self.lines(), is_header, note)
        if self.rows_left_out:
            note(f"left out {self.rows_left_out:,} hidden row(s) of sheet {self.sheet.title}")
        if columns := ", ".join(sorted(self.columns_left_out)):
            note(f"left out the hidden column(s) {columns} of sheet {self.sheet.title}")


def excel_rows(path: Path, is_header: IsHeader, note: Note) -> Iterator[Row]:
    """Every visible sheet that has a header. Formulas give their saved results."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GB. Save it as CSV")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            sheets, misses = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"], {}
            if hidden := [sheet.title for sheet in book.worksheets if sheet not in sheets]:
                note(f"left out the hidden sheet(s) {', '.join(hidden)}")
            for sheet in sheets:
                try:
                    yield from Sheet(sheet).rows(is_header, note)
                except NoHeader as miss:
                    misses[sheet.title] = miss.args
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError, expat.ExpatError, zlib.error) as error:
        raise UserError(f"{path} is damaged, or has a password ({error}). Save it again from the spreadsheet") from None
    if len(misses) == len(sheets):
        raise NoHeader(*max(misses.values(), key=len, default=()))
    for title, cells in misses.items():
        if len(cells) > 1:
            problem = f"no known header among {', '.join(cells[:9])}. Rename its columns, or hide the sheet"
            yield Row(f"sheet {title}", problem=problem)
        elif cells:
            note(f"left out sheet {title}, a single column with no known header")
