"""A table as one line a row, with every value under its heading, also where cells are merged."""

from collections.abc import Iterator
from typing import NamedTuple

_LONGEST_CELL = 300  # a longer one is a page laid out with a table: it keeps its paragraphs, and is not repeated
_DITTO = "〃"


class Cell(NamedTuple):
    text: str
    columns: int = 1
    rows: int = 1
    is_code: bool = False


def table_lines(rows: list[list[Cell]]) -> Iterator[str]:
    """A merged cell is repeated in each row and column that it spans. Each row lists the cells that begin in it."""
    if all(len(row) <= 1 for row in rows) and all(row[0].rows == 1 for row in rows if row):  # a frame around text
        yield from (row[0].text.rstrip() + "\n" for row in rows if row and row[0].text.strip())
        return
    starts = sorted({start for row in _placed(rows) for start in row})
    # A form gives each row a layout of its own, on a fine grid. It has no headings to stay under.
    is_form = len(starts) > 2 * max(map(len, _placed(rows)), default=0)
    for own, row in zip(rows, _placed(rows), strict=True):
        texts, cell, end = [], Cell(""), 0
        for column in sorted(row) if is_form or (len(row) == 1 and 0 in row) else starts:
            if column in row:
                cell, end = row[column], column + row[column].columns
                texts.append(cell.text)
            elif column < end:
                texts.append(_repeated(cell.text))
            elif column < max(row, default=0):
                texts.append("")
        if any(cell.text.strip() for cell in own):
            yield " | ".join(texts).strip() + "\n"


def _placed(rows: list[list[Cell]]) -> Iterator[dict[int, Cell]]:
    """Each row's cells by their first column, with those that reach down into it."""
    above: dict[int, Cell] = {}
    for cells in rows:
        row = {
            at: Cell(_repeated(cell.text), cell.columns, cell.rows - 1) for at, cell in above.items() if cell.rows > 1
        }
        column = 0
        for cell in cells:
            while column in row:
                column += row[column].columns
            # A nested table keeps its rows.
            keeps_lines = cell.is_code or len(cell.text) > _LONGEST_CELL or " | " in cell.text
            row[column] = cell._replace(text=cell.text.rstrip() if keeps_lines else " ".join(cell.text.split()))
        yield (above := row)


def _repeated(text: str) -> str:
    return _DITTO if len(text) > _LONGEST_CELL or "\n" in text else text
