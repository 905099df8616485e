"""Put a page's boxes into lines, in reading order: down each column of prose, and across the rows of a table."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import inf
from statistics import median
from typing import NamedTuple

from xihe.data.characters import width
from xihe.documents.boxes import (
    Box,
    Row,
    Rule,
    drawn_together,
    flatten,
    gap_between,
    is_code,
    line_of,
    rows_of,
    runs_leftwards,
)
from xihe.documents.reflow import DOT_LEADER, FINISHED
from xihe.documents.tables import columns_of, unruled_tables

_NARROWEST_GUTTER = 0.6  # in ems
_NARROWEST_PROSE = 16  # in Latin letters
_TALLEST_ROW = 7  # lines. More than this, drawn one side after the other, are columns and not a table's cells.
# A bullet or a number, hanging before its text.
_LABEL = re.compile(
    r"[^\w\s]|[①-⑳]|[(（\[]?(?:\d{1,3}|[A-Za-z]|[ivx]+|[一二三四五六七八九十]+)[.)）\]、]|\d+(?:\.\d+)+\."
)


class Gutter(NamedTuple):
    """White space from `left` to `right`, running down rows[start:end]."""

    left: float
    right: float
    start: int
    end: int


def lines_in_order(boxes: Sequence[Box], horizontals: Sequence[Rule] = ()) -> Iterator[Box]:
    rows = [_with_labels_attached(row) for row in rows_of(boxes)]
    blocks: dict[int, tuple[int, list[Box]]] = {}  # by the row at which they start: where they end, and their lines
    taken: set[int] = set()
    gutters = _gutters(rows)
    while gutters:
        gutter = gutters.pop()
        free = [at for at in range(gutter.start, gutter.end) if at not in taken]
        if len(free) < gutter.end - gutter.start:  # what is left of it may still be a block
            for start, end in _stretches(free):
                gutters.append(gutter._replace(start=start, end=end))
            gutters.sort(key=lambda gutter: gutter.end - gutter.start)
        elif block := _block(rows, gutter, horizontals, taken):
            start, end, lines = block
            blocks[start] = end, lines
            taken.update(range(start, end))
            gutters.append(gutter)
    at, edge = 0, max((box.right for box in boxes), default=0)
    margin = min((box.left for box in boxes), default=0)
    while at < len(rows):
        at, lines = blocks.get(at) or (at + 1, [line_of(rows[at])])
        yield from (line if line.edge else line._replace(margin=margin, edge=edge) for line in lines)


def _stretches(numbers: list[int]) -> Iterator[tuple[int, int]]:
    members = set(numbers)
    starts, ends = [n for n in numbers if n - 1 not in members], [n + 1 for n in numbers if n + 1 not in members]
    return zip(starts, ends, strict=True)


def _with_labels_attached(row: Row) -> Row:
    """A list is not a table of two columns."""
    if len(row) > 1 and _LABEL.fullmatch(row[0].text) and row[1].left - row[0].right < 3 * row[1].size:
        return [row[1]._replace(left=row[0].left, text=f"{row[0].text} {row[1].text}"), *row[2:]]
    return row


def _gutters(rows: list[Row]) -> list[Gutter]:
    """Each gap between boxes, followed up and down the page for as far as it stays open. The tallest comes last."""
    columns = [columns_of(row) for row in rows]
    gutters: list[Gutter] = []
    for seed, row in enumerate(rows):
        known = [gutter for gutter in gutters if gutter.end > seed]
        narrowest = _NARROWEST_GUTTER * min(box.size for box in row)
        # The lines of two columns need not be level, so a gap may show only in two rows together.
        for left, right in _gaps(columns[seed])[1:-1] or _gaps(columns_of(flatten(rows[seed : seed + 2])))[1:-1]:
            if right - left < narrowest or any(left <= gutter.left and gutter.right <= right for gutter in known):
                continue
            reach = []
            for step in (1, -1):
                at = seed + step
                while 0 <= at < len(rows):
                    gaps = ((max(left, start), min(right, end)) for start, end in _gaps(columns[at]))
                    start, end = max(gaps, key=lambda gap: gap[1] - gap[0])
                    if end - start < narrowest:
                        break
                    left, right, at = start, end, at + step
                reach.append(at)
            gutters.append(Gutter(left, right, reach[1] + 1, reach[0]))
    return sorted(gutters, key=lambda gutter: gutter.end - gutter.start)


def _gaps(columns: list[tuple[float, float]]) -> list[tuple[float, float]]:
    edges = [-inf, *(edge for column in columns for edge in column), inf]
    return list(zip(edges[::2], edges[1::2], strict=True))


def _block(
    rows: list[Row], gutter: Gutter, horizontals: Sequence[Rule], taken: set[int]
) -> tuple[int, int, list[Box]] | None:
    """The columns or the table that a gutter parts, with the rows at which they start and end."""
    for start, end in _column_rows(rows, gutter):
        left, right = _sides(rows[start:end], gutter)
        if runs_leftwards("".join(box.text for box in left + right)):
            left, right = right, left
        if left and right:
            return start, end, [*lines_in_order(left, horizontals), *lines_in_order(right, horizontals)]
    if span := _table_rows(rows, gutter):
        start, end = span
        while start and start - 1 not in taken and _is_heading_row(rows[start - 1], rows[start:end]):
            start -= 1
        return start, end, list(unruled_tables(rows[start:end], horizontals))
    return None


def _is_heading_row(row: Row, table: list[Row]) -> bool:
    """Headings that span several columns close the gutters between them."""
    columns, own = columns_of(flatten(table[:4])), columns_of(row)
    return (
        gap_between(row, table[0]) < 1.2 * row[0].size
        and len(own) < len(columns)
        and len(columns) > 2
        and (own[0][0] > columns[0][1] or (len(own) > 1 and own[0][1] < columns[1][0]))
        and all(box.kind == "prose" and not FINISHED.search(box.text) for box in row)
    )


def _sides(rows: list[Row], gutter: Gutter) -> tuple[list[Box], list[Box]]:
    boxes = flatten(rows)
    return [box for box in boxes if box.left < gutter.right], [box for box in boxes if box.left >= gutter.right]


def _column_rows(rows: list[Row], gutter: Gutter) -> Iterator[tuple[int, int]]:
    """The rows that are columns, if any are. Each gutter of three columns comes to this in turn."""
    start, end = gutter.start, gutter.end
    groups = drawn_together(rows[start:end])
    several = [
        (at, group)
        for at, group in zip(accumulate(map(len, groups), initial=start), groups, strict=False)
        if len(rows_of(_sides(group, gutter)[0])) > 1
    ]
    for at, group in several:
        if _was_drawn_as_columns(group, gutter, is_alone=len(several) == 1):
            first, last = at, at + len(group)
            while first > start and rows[first - 1][-1].left < gutter.right:  # the left column starts higher
                first -= 1
            while last < end and rows[last][0].left >= gutter.right:  # the right one ends lower
                last += 1
            yield first, last
    sides = _sides(rows[start:end], gutter)
    if (
        len(several) < 2
        and all(map(_is_prose, sides))
        and not _is_river(rows, gutter, min(len(rows_of(side)) for side in sides))
    ):
        bottom = rows[end - 1]
        is_heading = end < len(rows) and len(bottom) == 1 and gap_between(rows[end - 2], bottom) > bottom[0].size
        yield start, end - is_heading  # of the full-width text below, and too short to cross the gutter


def _was_drawn_as_columns(rows: list[Row], gutter: Gutter, is_alone: bool) -> bool:
    """`rows` were drawn one side after the other, as columns are, but so are the cells of a table's row."""
    left, right = _sides(rows, gutter)
    if len(rows) > _TALLEST_ROW:
        is_grid = sum(_is_parted(row, gutter) for row in rows) >= 0.9 * len(rows)
        return _is_prose(left) or _is_prose(right) or not is_grid
    if not (_is_prose(left) and _is_prose(right)):
        return False
    last = rows_of(left)[-1][-1]
    return is_alone or (len(rows) > 2 and gutter.left - last.right < 2 * last.size and not FINISHED.search(last.text))


def _is_river(rows: list[Row], gutter: Gutter, lines: int) -> bool:
    """The spaces of justified lines can line up too, but narrowly, raggedly and not for long."""
    parted = [row for row in rows[gutter.start : gutter.end] if _is_parted(row, gutter)]
    starts = Counter(round(next(box.left for box in row if box.left >= gutter.right)) for row in parted)
    if max(starts.values(), default=0) > 2:  # flush left
        return False
    return lines < 5 and (gutter.right - gutter.left) / rows[gutter.start][0].size < (1.5 if lines < 3 else 1.1)


def _is_parted(row: Row, gutter: Gutter) -> bool:
    return row[0].left < gutter.right <= row[-1].left


def _is_prose(boxes: list[Box]) -> bool:
    """One column of it, or several."""
    columns = ([box for box in boxes if left <= box.left <= right] for left, right in columns_of(boxes))
    return _runs_on(boxes) or (bool(boxes) and all(map(_runs_on, columns)))


def _runs_on(boxes: list[Box]) -> bool:
    """Do most lines fill the column, and run on into the next? The cells of a table each start afresh."""
    lines = [line_of(row) for row in rows_of(boxes)]
    if len(lines) < 2 or median(width(line.text) for line in lines) < _NARROWEST_PROSE:
        return False
    left, right = min(line.left for line in lines), max(line.right for line in lines)
    running_on = sum(
        line.right - left > 0.7 * (right - left) and not re.search("[.。]$", line.text) and not after.text[0].isupper()
        for line, after in pairwise(lines)
    )
    has_sentences = any(re.search(r"[^\W\dA-Z][.,،](?: |$)|[，。]", line.text) for line in lines)
    return has_sentences and running_on > 0.4 * (len(lines) - 1)


def _has_dot_leader(row: Row) -> bool:
    return bool(DOT_LEADER.search(" ".join(box.text for box in row)))


def _table_rows(rows: list[Row], gutter: Gutter) -> tuple[int, int] | None:
    """The first rows along a gutter that make a table."""
    parted = [at for at in range(gutter.start, gutter.end) if _is_parted(rows[at], gutter)]
    if len(parted) < 2 or all(is_code(rows[at]) for at in parted):
        return None
    if any(box.kind == "table" for at in parted for box in rows[at]):
        return None
    em = rows[parted[0]][0].size
    if _is_river(rows, gutter, len(parted)) or 2 * sum(map(_has_dot_leader, (rows[at] for at in parted))) > len(parted):
        return None
    start, end = parted[0], parted[-1] + 1
    usual_gap = max(gap_between(rows[at - 1], rows[at]) for at in parted[1:])

    def belongs(at: int, gap: float) -> bool:
        """A line of a wrapped cell is nearer than the rows are to each other, or clear of the first column."""
        if len(columns_of(rows[at])) > 1 and gap < usual_gap + em / 4:  # a row whose last or first cells are empty
            return True
        return gap < min(usual_gap - em / 4, 0.7 * em) or (rows[at][0].left >= gutter.right and gap < 0.7 * em)

    while start > gutter.start and belongs(start - 1, gap_between(rows[start - 1], rows[start])):
        start -= 1
    while end < gutter.end and belongs(end, gap_between(rows[end - 1], rows[end])):
        end += 1
    return start, end
