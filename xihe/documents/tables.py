"""Find a table's cells, by its rules or by the gaps between its columns, and write each row as one line."""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from statistics import median

from xihe.documents.boxes import Box, Page, Row, Rule, drawn_together, enclosing, flatten, gap_between, line_of, rows_of
from xihe.documents.reflow import SOFT_HYPHEN, close_gaps, space_between

_TOUCH = 3  # points by which two rules may miss each other
_TALLEST_CELL = 30  # lines. A taller one is a frame around the page's text.


def with_ruled_tables(page: Page) -> list[Box]:
    """The page's boxes, with one box for each row of a ruled table in place of those that stand in it."""
    boxes = list(page.boxes)
    for horizontals, verticals in _grids(page.horizontals, page.verticals):
        xs, ys = _edges(verticals, horizontals), _edges(horizontals, verticals)
        inside = {box for box in boxes if xs[0] < box.left + 1 < xs[-1] and ys[0] < box.middle < ys[-1]}
        is_table = len(xs) > 2 and len(xs) * len(ys) < 100 * len(inside)  # a chart's grid is nearly empty
        if is_table and (rows := _ruled_rows(inside, xs, ys, horizontals, verticals)):
            boxes = [box for box in boxes if box not in inside] + rows
    return boxes


def _grids(horizontals: Sequence[Rule], verticals: Sequence[Rule]) -> list[tuple[set[Rule], set[Rule]]]:
    """Sets of rules that touch, the narrowest first."""
    grids: list[tuple[set[Rule], set[Rule]]] = []
    for rule in horizontals:
        across, down = {rule}, {other for other in verticals if _spans(rule, other.at) and _spans(other, rule.at)}
        if down:
            touched = [grid for grid in grids if not down.isdisjoint(grid[1])]
            grids = [grid for grid in grids if down.isdisjoint(grid[1])]
            grids.append((across.union(*(grid[0] for grid in touched)), down.union(*(grid[1] for grid in touched))))
    return sorted(grids, key=lambda grid: max(rule.end - rule.start for rule in grid[0]))


def _spans(rule: Rule, place: float) -> bool:
    return rule.start - _TOUCH <= place <= rule.end + _TOUCH


def _edges(rules: set[Rule], crossing: set[Rule]) -> list[float]:
    """A table may be open at its sides, where the crossing rules end."""
    edges = sorted({rule.at for rule in rules})
    start, end = min(rule.start for rule in crossing), max(rule.end for rule in crossing)
    return [start] * (start < edges[0] - 2 * _TOUCH) + edges + [end] * (end > edges[-1] + 2 * _TOUCH)


def _ruled_rows(
    boxes: set[Box], xs: list[float], ys: list[float], horizontals: set[Rule], verticals: set[Rule]
) -> list[Box]:
    """A merged cell is written in each row and column that it spans, so that values stay under their headings."""
    rules_at = defaultdict(list)
    for direction, rules in (("across", horizontals), ("down", verticals)):
        for rule in rules:
            rules_at[direction, rule.at].append(rule)
    first: dict[tuple[int, int], tuple[int, int]] = {}  # for each square of the grid, the first square of its cell
    for row, (top, bottom) in enumerate(pairwise(ys)):
        for column, (left, right) in enumerate(pairwise(xs)):
            if column and not any(_spans(rule, (top + bottom) / 2) for rule in rules_at["down", left]):
                first[row, column] = first[row, column - 1]
            elif row and not any(_spans(rule, (left + right) / 2) for rule in rules_at["across", top]):
                first[row, column] = first[row - 1, column]
            else:
                first[row, column] = row, column
    cells = defaultdict(list)
    for box in boxes:
        cells[first[bisect(ys, box.middle) - 1, bisect(xs, box.left + 1) - 1]].append(box)
    if len(cells) < 2 or any(len(rows_of(cell)) > _TALLEST_CELL for cell in cells.values()):
        return []
    lines = []
    for row, (top, bottom) in enumerate(pairwise(ys)):
        keys = [first[row, column] for column in range(len(xs) - 1)]
        if not any(cells[key] for key in keys if key[0] == row):
            continue
        parts = _unruled_parts([cells[key] for key in (keys if len(set(keys)) > 1 else keys[:1])])
        text = "\n".join(_row_text(part) for part in parts)
        line = enclosing([box for key in keys if key[0] == row for box in cells[key]], text, "table")
        lines.append(line._replace(left=xs[0], top=top, right=xs[-1], bottom=bottom))
    return lines


def _unruled_parts(cells: list[list[Box]]) -> list[list[list[Box]]]:
    """Some tables have no rule between their rows. Then each row was drawn from end to end before the next."""
    groups = [set(flatten(group)) for group in drawn_together(rows_of({box for cell in cells for box in cell}))]
    parts = [[[box for box in cell if box in group] for cell in cells] for group in groups]
    return parts if all(part[0] and len({cell[0] for cell in part if cell}) > 1 for part in parts) else [cells]


def _row_text(cells: list[list[Box]]) -> str:
    """Empty cells keep their place, so that values stay under their headings."""
    last = max(at for at, cell in enumerate(cells) if cell)
    return " | ".join(map(_cell_text, cells[: last + 1])).strip()


def _cell_text(boxes: list[Box]) -> str:
    text = ""
    for row in rows_of(boxes):
        line = " ".join(box.text for box in row)
        if re.search("[a-z]-$", text) and line[0].islower():
            text = text[:-1] + SOFT_HYPHEN + line
            continue
        text += line if not text or re.search(r"\S[-/]$", text) else space_between(text, line) + line
    return close_gaps(text)


def columns_of(boxes: list[Box]) -> list[tuple[float, float]]:
    """The left and right edge of each stretch between the gaps that no box crosses."""
    columns: list[tuple[float, float]] = []
    for box in sorted(boxes):
        if columns and box.left - columns[-1][1] < box.size / 2:
            columns[-1] = columns[-1][0], max(columns[-1][1], box.right)
        else:
            columns.append((box.left, box.right))
    return columns


def unruled_tables(rows: list[Row], horizontals: Sequence[Rule]) -> Iterator[Box]:
    """A line across the first column is a subheading, or else parts two tables whose columns do not agree."""
    groups, start = drawn_together(rows), 0
    for at, group in enumerate(groups):
        if at > start and len(columns_of(flatten(group))) == 1:
            above, below = (
                flatten(row for part in parts for row in part) for parts in (groups[start:at], groups[at + 1 :])
            )
            if (
                below
                and group[0][0].left < columns_of(above)[0][1]
                and len(columns_of(above + below)) < max(len(columns_of(above)), len(columns_of(below)))
            ):
                yield from _unruled_table(rows_of(above), horizontals)
                start = at
    yield from _unruled_table([row for group in groups[start:] for row in group], horizontals)


def _unruled_table(rows: list[Row], horizontals: Sequence[Rule]) -> Iterator[Box]:
    """The columns are those of the fullest lines, since a heading may span several."""
    counts = [len(columns_of(row)) for row in rows]
    fullest = columns_of(flatten(row for row, count in zip(rows, counts, strict=True) if count == max(counts)))
    columns = max(columns_of(flatten(rows)), fullest, key=len)

    def column(box: Box) -> int:
        overlaps = [min(right, box.right) - max(left, box.left) for left, right in columns]
        return next((at for at, overlap in enumerate(overlaps) if overlap > 0), overlaps.index(max(overlaps)))

    groups = drawn_together(rows)
    if 2 * max(map(len, groups)) > len(rows) > 3 and counts.count(max(counts)) > 0.8 * len(rows):
        groups = [[row] for row in rows]  # it was drawn column by column
    filled = [{column(box) for box in flatten(group)} for group in groups]
    gaps = [gap_between(above[-1], below[0]) for above, below in pairwise(groups)]
    between_rows = [gap for gap, pair in zip(gaps, pairwise(filled), strict=True) if min(map(len, pair)) > 1]
    row_gap = median(between_rows) if between_rows else max(gaps, default=0)

    def continues(at: int) -> bool:
        """Is groups[at] the rest of cells that began above it?"""
        above, box, gap = groups[at - 1][-1][0], groups[at][0][0], gaps[at - 1]
        if any(above.middle < rule.at < box.middle and _spans(rule, box.left) for rule in horizontals):
            return False
        is_partial = len(filled[at]) == 1 or (len(filled[at - 1]) == 1 and at > 1)  # the first line may be a caption
        if gap < 0 or (gap < row_gap - box.size / 4 and is_partial):
            return True
        starts_afresh = box.text.isascii() and not box.text[0].islower()
        return (
            0 not in filled[at]
            and gap < 0.7 * box.size
            and (gap < row_gap - box.size / 4 or (len(filled[at]) == 1 and not starts_afresh))
        )

    table = groups[:1]
    for at, group in enumerate(groups[1:], 1):
        if continues(at):
            table[-1] = table[-1] + group
        else:
            table.append(group)
    spanning: list[list[Box]] = []  # the first cells of the row above, if they stand beside several rows
    for group in table:
        cells: list[list[Box]] = [[] for _ in columns]
        for box in flatten(group):
            cells[column(box)].append(box)
        if not any(cells[1:]):
            yield from map(line_of, group)
            continue
        if any(cells[: len(spanning)]):
            spanning = []
        cells[: len(spanning)] = spanning
        count, parts = _sub_rows(cells)
        spanning = cells[:count] if count else spanning
        texts = (_row_text(_with_spans(part, max(fullest, columns, key=len), horizontals)) for part in parts)
        yield enclosing(flatten(group), "\n".join(texts), "table")


def _sub_rows(cells: list[list[Box]]) -> tuple[int, list[list[list[Box]]]]:
    """How many cells stand beside several rows, and those rows. Each was drawn from end to end before the next."""
    for count in range(1, len(cells)):
        rest = cells[count:]
        if not (any(cells[:count]) and any(rest)):
            continue
        parts = _unruled_parts(rest)
        if len(rest) == 1 and all(re.fullmatch(r"\W?\d[\d.,]*\d?%?(?<![.,])", box.text) for box in rest[0]):
            parts = [[row] for row in rows_of(rest[0])]  # numbers do not wrap
            if any(len(rows_of(cell)) > 1 for cell in cells[:count]):
                continue
        if len(parts) > 1:
            return count, [cells[:count] + part for part in parts]
    return 0, [cells]


def _with_spans(cells: list[list[Box]], columns: list[tuple[float, float]], rules: Sequence[Rule]) -> list[list[Box]]:
    """A cell counts in the empty columns beside it that a short rule under it covers, or that it is centred over."""
    filled = list(cells)
    for at, cell in enumerate(cells):
        if not cell:
            continue
        box, (left, right) = enclosing(cell, "", "table"), columns[at]
        centre = (box.left + box.right) / 2
        under = [rule for rule in rules if 0 < rule.at - box.middle < 1.5 * box.size and _spans(rule, centre)]
        under = [rule for rule in under if rule.start > columns[0][1]]
        shifts = box.left - left, box.right - right
        is_astray = min(shifts) > box.size / 4 or max(shifts) < -box.size / 4  # of its own column, to one side
        spans = []
        for first, last in product(range(at + 1), range(at, len(cells))):
            if first < last and sum(map(bool, filled[first : last + 1])) == 1:
                start, end = columns[first][0], columns[last][1]
                if any(_spans(rule, start) and _spans(rule, end) for rule in under):
                    spans.append((0.0, first - last, first, last))
                elif is_astray and (off := abs(centre - (start + end) / 2)) < 1.5 * box.size:
                    spans.append((off // box.size + 1, last - first, first, last))
        if spans:
            *_, first, last = min(spans)
            filled[first : last + 1] = [cell] * (last + 1 - first)
    return filled[:1] if all(cell is filled[0] for cell in filled) else filled
