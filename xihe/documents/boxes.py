"""What a page holds, whether it came from a PDF's text layer or from OCR: boxes of text, and ruled lines."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise, takewhile
from typing import Literal, NamedTuple

from xihe.data.characters import WIDE, width
from xihe.documents.reflow import space_between

RIGHT_TO_LEFT = re.compile("[\u0590-\u065f\u066e-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")  # without digits


class Box(NamedTuple):
    """Words that stand together on a line, or a whole line. `top` grows down the page."""

    left: float
    top: float
    right: float
    bottom: float
    text: str
    size: float  # of the font: one em
    order: int = 0  # in which it was drawn
    kind: Literal["prose", "code", "table"] = "prose"
    pale: bool = False
    font: str = ""
    margin: float = 0  # the left edge of the column that a line stands in
    edge: float = 0  # and its right edge

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2

    @property
    def column_width(self) -> float:
        """Of one Latin letter, on average."""
        return max((self.right - self.left) / width(self.text), self.size / 4)


class Rule(NamedTuple):
    """A horizontal line at the height `at`, or a vertical one that far from the left."""

    at: float
    start: float
    end: float


class Page(NamedTuple):
    boxes: Sequence[Box] = ()
    height: float = 0
    horizontals: Sequence[Rule] = ()
    verticals: Sequence[Rule] = ()
    turned: Sequence[Box] = ()  # text at an angle to the rest, each box measured along its own direction
    angle: int = 0  # by which a PDF's page was turned clockwise, to make its text level
    equations: int = 0  # that were replaced by a mark
    beyond_edge: int = 0  # characters that no viewer shows
    is_ocr: bool = False


Row = list[Box]  # boxes at one height, from left to right


def rows_of(boxes: Iterable[Box]) -> list[Row]:
    rows: list[Row] = []
    for box in sorted(boxes, key=lambda box: box.middle):
        if rows and box.middle - rows[-1][0].middle < 0.45 * max(box.size, rows[-1][0].size):
            rows[-1].append(box)
        else:
            rows.append([box])
    return [sorted(row) for row in rows]


def flatten(rows: Iterable[Row]) -> list[Box]:
    return [box for row in rows for box in row]


def gap_between(above: Row, below: Row) -> float:
    return min(box.top for box in below) - max(box.bottom for box in above)


def drawn_together(rows: list[Row]) -> list[list[Row]]:
    """Cut wherever all that is above was drawn before all that is below.

    Most programs draw a table cell by cell and a page column by column, so a group is a table's row with its wrapped
    cells, or a whole set of columns.
    """
    last_above = accumulate((max(box.order for box in row) for row in rows), max)
    first_below = list(accumulate((min(box.order for box in row) for row in reversed(rows)), min))[::-1]
    cuts = [at for at, (last, first) in enumerate(zip(last_above, first_below[1:], strict=False), 1) if last <= first]
    return [rows[start:end] for start, end in pairwise([0, *cuts, len(rows)])]


def usual_size(boxes: Iterable[Box]) -> float:
    """The size in which most of the text is set."""
    sizes: Counter[float] = Counter()
    for box in boxes:
        sizes[round(box.size, 1)] += len(box.text)
    return max(sizes, key=sizes.__getitem__, default=0)


def enclosing(boxes: Sequence[Box], text: str, kind: Literal["prose", "code", "table"]) -> Box:
    left, top = min(box.left for box in boxes), min(box.top for box in boxes)
    right, bottom = max(box.right for box in boxes), max(box.bottom for box in boxes)
    return Box(left, top, right, bottom, text, usual_size(boxes), min(box.order for box in boxes), kind)


def is_code(row: Row) -> bool:
    """Chinese has no fixed-width font to tell by, so it counts only in a comment, a string or a command."""
    row = row[:1] + list(takewhile(lambda box: not box.text.startswith(("#", "//")), row[1:]))  # a comment in any font
    start = re.split(f"[{WIDE}]", text := " ".join(box.text for box in row))[0]
    fixed_width = all(box.kind == "code" or not re.search("[A-Za-z]", box.text) for box in row)
    return fixed_width and row[0].kind == "code" and (start == text or bool(re.search("""[#$="']|/[/*]|-- """, start)))


def runs_leftwards(text: str) -> bool:
    return 2 * len(RIGHT_TO_LEFT.findall(text)) > sum(map(str.isalpha, text))


def line_of(row: Row) -> Box:
    """Code keeps the width of its gaps. In other text a wide gap parts two fields."""
    if len(row) > 1 and runs_leftwards("".join(box.text for box in row)):
        return enclosing(row, " ".join(box.text for box in reversed(row)), row[0].kind)
    code, text, has_fields = is_code(row), row[0].text, row[0].kind == "table"
    for before, box in pairwise(row):
        gap = box.left - before.right
        if code:
            text += " " * round(gap / row[0].column_width)
        elif (gap > 3 * box.size and len(text) > 1) or (gap < -box.size and min(len(text), len(box.text)) > 1):
            text, has_fields = text + " | ", True
        elif gap > 0.15 * box.size:
            text += " " if gap > 0.6 * box.size else space_between(before.text, box.text)
        text += box.text
    return enclosing(row, text, "table" if has_fields else "code" if code else "prose")
