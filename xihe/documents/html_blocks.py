"""The lines, lists and tables of a web page, while they are being filled."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from xihe.data.marks import spell_out
from xihe.documents.blanks import show_blanks
from xihe.documents.cells import Cell
from xihe.documents.numbering import numeral
from xihe.documents.reflow import space_between

# Preformatted white space is held as noncharacters, so that it is not collapsed with the rest of its line.
_SPACES, _KEPT_SPACES = " \t\n", "\ufde0\ufde1\ufde2"
KEEP_SPACES, _RESTORE = str.maketrans(_SPACES, _KEPT_SPACES), str.maketrans(_KEPT_SPACES, _SPACES)
COUNTDOWN = "\ufde3"  # a number in a reversed list, which is known only at the list's end


@dataclass
class Lines:
    """The text of a page, or of one table cell."""

    left_out: Counter[str]
    finished: list[str] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)  # of the line in hand
    label: str = ""  # of a list item whose first line is yet to come
    has_code: bool = False

    def end_line(self) -> None:
        marked = _collapse(show_blanks("".join(self.pieces)))
        if line := spell_out(marked, self.left_out).strip(" ").strip(_KEPT_SPACES[-1]):
            self.finished.append(self.label + re.sub(" +", " ", line).translate(_RESTORE) + "\n")
            self.label = ""
        self.pieces.clear()

    def take(self) -> list[str]:
        lines, self.finished = self.finished, []
        return lines

    def close(self) -> str:
        self.end_line()
        return "".join(self.take())


@dataclass
class ItemList:
    style: str | None  # of its numerals. None for bullets
    number: int | None = 1  # of the next item. None while a reversed list does not know it
    step: int = 1
    depth: int = 0

    def next_label(self, attributes: Mapping[str, str]) -> str:
        if self.style is None or self.number is None:
            return "  " * self.depth + ("- " if self.style is None else f"{COUNTDOWN}. ")
        number = integer(attributes, "value", self.number)
        self.number = number + self.step
        return f"{'  ' * self.depth}{numeral(number, self.style)}. "


@dataclass
class Table:
    rows: list[list[Cell]] = field(default_factory=list)
    group_start: int = 0

    def end_group(self) -> None:
        """No cell reaches past the end of its thead or tbody."""
        for at, row in enumerate(self.rows[self.group_start :], self.group_start):
            row[:] = [cell._replace(rows=min(cell.rows, len(self.rows) - at)) for cell in row]
        self.group_start = len(self.rows)


def integer(attributes: Mapping[str, str], name: str, default: int) -> int:
    found = re.match(r"\s*(-?\d{1,9})", attributes.get(name, ""))
    return int(found[1]) if found else default


def _collapse(text: str) -> str:
    def gap(found: re.Match[str]) -> str:
        start, end = found.span()
        return space_between(text[max(start - 2, 0) : start], text[end : end + 2]) if "\n" in found[0] else " "

    return re.sub(r"[ \t\r\n\f]{2,}|[\t\r\n\f]", gap, text)
