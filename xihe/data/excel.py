"""An Excel workbook's rows as they look: merged, formatted, and without what is hidden or struck out."""

import datetime
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import repeat
from pathlib import Path
from typing import Any
from xml.parsers import expat

from xihe.base.errors import UserError
from xihe.data.marks import LOWERED, RAISED, STRUCK, report, spell_out, wrap
from xihe.data.numberformat import UnknownFormat, show_number, show_text
from xihe.data.records import BadRow, Note, Row
from xihe.data.tables import Cells, IsHeader, NoHeader, as_names, named_rows, split_header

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
_SCRIPTS = {"superscript": RAISED, "subscript": LOWERED}
# XlsxWriter (pandas' default) and PhpSpreadsheet save 0 for a formula, and ask for it to be calculated on opening.
# A spreadsheet program that saves the file puts its own calcId in place of theirs.
_PLACEHOLDER_RESULTS = re.compile(rb'<calcPr calcId="(124519|999999)"[^>]* fullCalcOnLoad="1"')


class StruckOut(str):
    """The empty text of a cell that is struck out whole."""


def _cell_rows(sheet: Any, zero_is_placeholder: bool) -> Iterator[Any]:
    """Iterating over the sheet itself would lose the formatting inside cells, and which of them are formulas."""
    from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> Any:
            cell = super().parse_cell(element)
            if element.find(FORMULA_TAG) is not None:
                result = element.findtext(VALUE_TAG)
                is_empty_text = element.get("t") == "str" and result == ""
                if (cell["value"] is None and not is_empty_text) or (zero_is_placeholder and result == "0"):
                    cell["data_type"] = "f"  # a formula with no result
            return cell

    sheet.reset_dimensions()  # some writers state too small a size, which would cut the table short
    done = 0
    with sheet._get_source() as xml:
        for number, cells in Parser(xml, sheet._shared_strings, data_only=True, rich_text=True).parse():
            yield from repeat((), number - done - 1)  # empty rows are not stored
            yield sheet._get_row(cells)
            done = number


class Sheet:
    """openpyxl streams the cells. What is merged or hidden it gives only with the whole sheet in memory."""

    def __init__(self, sheet: Any, zero_is_placeholder: bool) -> None:
        self.sheet = sheet
        self.cell_rows = _cell_rows(sheet, zero_is_placeholder)
        self.hidden_rows: set[int] = set()
        self.hidden_columns: list[range] = []
        self.merged: dict[int, list[tuple[int, int, int]]] = defaultdict(list)  # first row: [(left, right, last row)]
        self.merged_at: dict[str, list[slice]] = {}  # a line's place: the columns of each merged cell in it
        self.left_out: Counter[str] = Counter()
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

                left, first, right, last = range_boundaries(attributes["ref"])
                self.merged[first].append((left, right, last))

    def _spelled_out(self, runs: list[Any], cell_font: Any) -> str:
        """A run of text with no font of its own has the cell's."""
        marked = ""
        for run in runs:
            text, font = str(run), getattr(run, "font", cell_font)
            marked += STRUCK * bool(text.strip()) if font.strike else wrap(text, _SCRIPTS.get(font.vertAlign, ""))
        text = spell_out(marked, self.left_out)
        return StruckOut() if STRUCK in marked and not text.strip() else text

    def _as_shown(self, cell: Any) -> Any:
        value, epoch = cell.value, self.sheet.parent.epoch
        if cell.data_type == "f":
            mend = "Open and save the file in a spreadsheet program"
            value = BadRow(f"cell {cell.coordinate} holds a formula that was never calculated. {mend}")
        if value is None or value == "":
            return ""
        if isinstance(value, list) or cell.font.strike:
            value = self._spelled_out(value if isinstance(value, list) else [value], cell.font)
        if isinstance(value, BadRow | StruckOut):
            return value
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
        spans: dict[int, tuple[int, int, Any]] = {}  # left column: (right column, last row, value)
        previous: list[Any] = []
        for number, row in enumerate(self.cell_rows, 1):
            cells = list(map(self._as_shown, row))
            for column in (column for hidden in self.hidden_columns for column in hidden[: len(cells)]):
                if column <= len(cells) and cells[column - 1]:
                    self.columns_left_out.add(row[column - 1].column_letter)
                    cells[column - 1] = ""
            spans = {column: span for column, span in spans.items() if span[1] >= number}
            has_own_value = any(cell for column, cell in enumerate(cells, 1) if column not in spans)
            for column, right, last in self.merged.get(number, ()):
                spans[column] = right, last, cells[column - 1] if column <= len(cells) else ""
            for column, (_, _, value) in spans.items():
                cells += [""] * (column - len(cells))
                cells[column - 1] = value
            if number in self.hidden_rows:
                self.left_out["hidden row(s)"] += has_own_value
            elif has_own_value or not spans or list(filter(None, cells)) != previous:  # or it is one tall row
                previous, place = list(filter(None, cells)), f"sheet {self.sheet.title}, row {number}"
                self.merged_at[place] = [slice(left - 1, span[0]) for left, span in spans.items()]
                yield place, cells

    def _fitted(self, header: Cells, lines: Iterator[Cells], is_header: IsHeader) -> Iterator[Cells]:
        """The lines that hold data, with a value under a merged header moved to that header's first column."""
        names = as_names(header[1])
        wide = [span for span in self.merged_at[header[0]] if names[span.start] and span.stop > span.start + 1]
        for place, cells in lines:
            merged = self.merged_at.pop(place)
            cells += [""] * (len(names) - len(cells))
            repeated = {name for span in merged for name in names[span][:1] if [name] == as_names(cells[span][:1])}
            if repeated and not is_header(set(names) - repeated):
                continue  # the lower row of a header that is two rows tall
            for span in wide:
                values = [cell for cell in cells[span] if str(cell).strip()] or [cells[span.start]]
                if len(values) > 1:
                    problem = f"the header {names[span.start]!r} is merged over {len(values)} values of this row"
                    values = [BadRow(f"{problem}. Unmerge it, and give each column its own name")]
                cells[span] = values + [""] * (len(cells[span]) - 1)
            values_by_name = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            filled = [name for name, cell in values_by_name.items() if str(cell).strip()]
            struck = [name for name, cell in values_by_name.items() if isinstance(cell, StruckOut)]
            if struck and is_header(filled + struck) and not is_header(filled):
                self.left_out["struck-out row(s)"] += 1
            elif len(filled) == 1 and any(is_header(names[span]) for span in merged) and not is_header(filled):
                self.left_out["heading(s) merged across the table"] += 1
            else:
                yield place, cells

    def rows(self, is_header: IsHeader, note: Note) -> Iterator[Row]:
        header, lines = split_header(self.lines(), is_header, note)
        yield from named_rows(header, self._fitted(header, lines, is_header), note, has_separators=False)
        report(self.left_out, lambda text: note(f"{text} of sheet {self.sheet.title}"))
        if columns := ", ".join(sorted(self.columns_left_out)):
            note(f"left out the hidden column(s) {columns} of sheet {self.sheet.title}")


def excel_rows(path: Path, is_header: IsHeader, note: Note) -> Iterator[Row]:
    """Every visible sheet that has a header. Formulas give their saved results."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES >> 30} GB. Save it as CSV")
            parts = (name for name in archive.namelist() if name.endswith("workbook.xml"))
            zero_is_placeholder = any(_PLACEHOLDER_RESULTS.search(archive.read(name)) for name in parts)
        with closing(openpyxl.load_workbook(path, read_only=True, rich_text=True)) as book:
            sheets, misses = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"], {}
            if hidden := [sheet.title for sheet in book.worksheets if sheet not in sheets]:
                note(f"left out the hidden sheet(s) {', '.join(hidden)}")
            for sheet in sheets:
                try:
                    yield from Sheet(sheet, zero_is_placeholder).rows(is_header, note)
                except NoHeader as miss:
                    misses[sheet.title] = miss.args
    except (zipfile.BadZipFile, LookupError, SyntaxError, ValueError, expat.ExpatError, zlib.error) as error:
        raise UserError(f"{path} is damaged, or has a password ({error}). Save it again from the spreadsheet") from None
    if len(misses) == len(sheets):
        raise NoHeader(*max(misses.values(), key=len, default=()))
    for title, cells in misses.items():
        if len(cells) > 1:
            problem = f"no known header among {', '.join(cells[:9])}. Rename its columns, or hide the sheet"
            yield Row(f"sheet {title}", problem=problem)
        elif cells:
            note(f"left out sheet {title}, a single column with no known header")
