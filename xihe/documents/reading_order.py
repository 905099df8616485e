"""Put the boxes that OCR found into reading order: down each column of prose, and across the rows of a table."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from xihe.data.characters import width
from xihe.documents.reflow import space_between

_PROSE_WIDTH = 24  # columns. The lines of a text column are longer than most table cells.


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float
    text: str
    confidence: float = 1.0

    @property
    def height(self) -> float:
        return self.bottom - self.top


def lines_in_order(boxes: list[Box]) -> Iterator[str]:
    rows = _rows(boxes)
    at = 0
    while at < len(rows):
        end = _end_of_columns(rows, at)
        columns = _columns([box for row in rows[at:end] for box in row])
        if len(columns) > 1 and all(map(_is_prose, columns)):
            for column in columns:
                yield from lines_in_order(column)
        else:
            yield from map(_line, rows[at:end])
        at = end


def _rows(boxes: list[Box]) -> list[list[Box]]:
    rows: list[list[Box]] = []
    for box in sorted(boxes, key=lambda box: box.top + box.bottom):
        if rows and (box.top + box.bottom) / 2 < rows[-1][0].bottom:
            rows[-1].append(box)
        else:
            rows.append([box])
    return [sorted(row) for row in rows]


def _columns(boxes: list[Box]) -> list[list[Box]]:
    """Split at each gutter that no box crosses."""
    columns: list[list[Box]] = []
    edge = float("-inf")
    for box in sorted(boxes):
        if box.left > edge:
            columns.append([])
        columns[-1].append(box)
        edge = max(edge, box.right)
    return columns


def _end_of_columns(rows: list[list[Box]], start: int) -> int:
    """The rows from `start` up to the one returned have a gutter in common."""
    end = start + 1
    while end < len(rows) and len(_columns([box for row in rows[start : end + 1] for box in row])) > 1:
        end += 1
    if start + 1 < end < len(rows):
        last, before = rows[end - 1], rows[end - 2]
        if len(last) == 1 and last[0].top - before[0].bottom > last[0].height / 2:
            return end - 1  # a heading over the full-width text below, too short to cross the gutter
    return end


def _is_prose(column: list[Box]) -> bool:
    return len(column) > 2 and median(width(box.text) for box in column) >= _PROSE_WIDTH


def _line(row: list[Box]) -> str:
    line = row[0].text
    for before, box in pairwise(row):
        apart = box.left - before.right > min(box.height, before.height) / 2 and before.text != "•"
        line += (" | " if apart else space_between(before.text, box.text)) + box.text
    return line
