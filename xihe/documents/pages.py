"""Turn a document's pages into one text, without watermarks, running headers, footers and page numbers."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from xihe.documents.boxes import Box, Page, Row, flatten, gap_between, rows_of, usual_size
from xihe.documents.paragraphs import paragraphs
from xihe.documents.reading_order import lines_in_order
from xihe.documents.tables import with_ruled_tables

_MARGIN, _NUMBER_MARGIN = 0.1, 0.2  # of the page's height. LaTeX sets its page numbers far from the edge.
_DEPTH = 3  # lines at each end of a page that may be margin
_REACH = 4  # pages each way: headers alternate between left and right pages, and change with the chapter
_ROMAN = [
    tens + ones for tens in ("", "x", "xx") for ones in ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
]

_PAGE_LABEL = re.compile(r"(?i)第 ?\d+ ?页(?:[ ,，/]*共 ?\d+ ?页)?|page \d+(?: ?(?:of|/) ?\d+)?|[-–—] ?\d+ ?[-–—]")
# Where a page number stands in a longer line: at either end, or beside the word for page.
_PAGE_NUMBER = re.compile(
    r"(?i)^\W*(\d{1,5})\b|(?<![\d.])(\d{1,5}|\b[ivx]+)(?: ?(?:/|of) ?\d+)?[^\w.。]*$"
    r"|page (\d{1,5})(?= ?(?:of|/|\|))|第 ?(\d{1,5}) ?页(?![\u4e00-\u9fff])"
)
_BARE_NUMBER = re.compile(r"(?i)\W*(?:\d+|[ivx]+)(?: ?(?:/|of) ?\d+)?\W*")
_NUMBERED_HEADING = re.compile(r"(?i)(?:chapter|section|part|article|lesson|question|step|table|figure|[图表]) ?\d+")


def join_pages(pages: Sequence[Page], note: Callable[[str], None]) -> str:
    pages = [page._replace(boxes=with_ruled_tables(page)) for page in _without_watermarks(pages, note)]
    lines: list[Box] = []
    for page in _without_margins(pages):
        lines += lines_in_order(page.boxes, page.horizontals)
        # Text at an angle stands by itself after the page, like a table's row.
        lines += (line._replace(kind="table") for line in lines_in_order(page.turned))
    return "\n".join(paragraphs(lines))


def _without_watermarks(pages: Sequence[Page], note: Callable[[str], None]) -> list[Page]:
    """A watermark is turned or pale, and is repeated, or large, or lies over the text. Or it is huge, and does that."""
    size = usual_size(box for page in pages for box in page.boxes if not box.pale)
    turned = Counter(box.text for page in pages for box in page.turned)
    large = Counter(box.text for page in pages for box in page.boxes if box.pale and box.size > 2 * size > 0)

    def stands_out(box: Box) -> bool:
        return box.pale or box.size > 3 * size > 0

    marks = {text for text, count in large.items() if count >= max(len(pages), 2)}
    for page in pages:
        body = [box for box in page.boxes if not stands_out(box)]
        marks.update(box.text for box in page.boxes if stands_out(box) and any(_covers(box, other) for other in body))
        for box in page.turned:
            if box.pale or box.size > 1.5 * size > 0 or (turned[box.text] > 2 and re.search(r"[^\W\d]{2}", box.text)):
                marks.add(box.text)
    if shown := sorted(marks, key=lambda text: (-len(text), text)):
        note(f"left out as a watermark: {', '.join(shown[:5])}{' and others' * (len(shown) > 5)}")
    return [
        page._replace(
            boxes=[box for box in page.boxes if not (stands_out(box) and box.text in marks)],
            turned=[box for box in page.turned if box.text not in marks],
        )
        for page in pages
    ]


def _covers(box: Box, other: Box) -> bool:
    across = min(box.right, other.right) - max(box.left, other.left)
    return across > 1.5 * other.size and min(box.bottom, other.bottom) - max(box.top, other.top) > other.size / 3


def _signatures(text: str, page: int) -> set[str]:
    """Keys that match a header or footer across pages: the text, and the text with its page number as an offset."""
    signatures = {text}
    if not _NUMBERED_HEADING.fullmatch(text):
        for found in _PAGE_NUMBER.finditer(text):
            start, end = found.span(found.lastindex or 0)
            numeral = text[start:end].lower()
            if numeral.isdecimal() or numeral in _ROMAN:
                number = int(numeral) if numeral.isdecimal() else _ROMAN.index(numeral)
                signatures.add(f"{text[:start]}<{number - page}>{text[end:]}")
    return {"".join(signature.split()) for signature in signatures}


def _margin_rows(page: Page) -> list[list[Row]]:
    """For the top and the bottom, the rows near the edge that white space sets off from the body, outermost first."""
    rows = rows_of(page.boxes)
    gaps = [gap_between(above, below) for above, below in pairwise(rows)]
    usual_gap = sorted(gaps)[len(gaps) // 4] if len(gaps) > 2 else 0
    ends = []
    for inward, gaps_inward in ((rows, gaps), (rows[::-1], gaps[::-1])):
        depth = 0
        for count, (row, gap) in enumerate(zip(inward[:_DEPTH], [*gaps_inward, page.height], strict=False), 1):
            if _from_edge(row[0], page) > _NUMBER_MARGIN or (row[0].kind == "table" and not _is_in_margin(row, page)):
                break
            if gap > max(usual_gap, 0) + row[0].size / 2 or any(_PAGE_LABEL.fullmatch(box.text) for box in row):
                depth = count
        ends.append(inward[:depth])
    return ends


def _from_edge(box: Box, page: Page) -> float:
    return min(box.middle, page.height - box.middle) / page.height


def _is_in_margin(row: Row, page: Page) -> bool:
    return _from_edge(row[0], page) < _MARGIN


def _without_margins(pages: list[Page]) -> list[Page]:
    size = usual_size(box for page in pages for box in page.boxes)
    margins = [_margin_rows(page) for page in pages]
    texts = [[box.text for box in page.boxes] for page in pages]
    places = [  # the heights at which each signature stands in a page's margins
        {(key, box.middle / page.height) for box in flatten(top + bottom) for key in _signatures(box.text, number)}
        for number, (page, (top, bottom)) in enumerate(zip(pages, margins, strict=True))
    ]

    def is_running(row: Row, number: int) -> bool:
        page = pages[number]
        nearby = range(max(number - _REACH, 0), min(number + _REACH + 1, len(pages)))
        others = [other for other in nearby if texts[other] and texts[other] != texts[number]]

        def repeats(box: Box, keys: set[str]) -> bool:
            height = box.middle / page.height
            found = sum(any(key in keys and abs(at - height) < 0.02 for key, at in places[other]) for other in others)
            return found >= (2 if len(others) > 2 and len(pages) > 2 * _REACH else 1)

        def is_page_number(box: Box) -> bool:
            if _PAGE_LABEL.fullmatch(box.text) or (len(row) == 1 and box.text == str(number + 1)):
                return True
            counting = _signatures(box.text, number) - {"".join(box.text.split())}
            return bool(_BARE_NUMBER.fullmatch(box.text)) and repeats(box, counting)

        if max(box.size for box in row) > 1.3 * size:  # a title
            return False
        if any(map(is_page_number, row)) and (_is_in_margin(row, page) or _stands_outside(row)):
            return True
        return _is_in_margin(row, page) and all(repeats(box, _signatures(box.text, number)) for box in row)

    def _stands_outside(row: Row) -> bool:
        """A page number is alone, or far from the header beside it. A numbered heading is not."""
        return len(row) == 1 or max(b.left - a.right for a, b in pairwise(row)) > 4 * row[0].size

    bodies = []
    for number, page in enumerate(pages):
        running: set[Box] = set()
        for rows in margins[number]:
            for row in rows:
                if not is_running(row, number) and not _is_in_margin(row, page):
                    break
                running.update(row if is_running(row, number) else [])
        bodies.append(page._replace(boxes=[box for box in page.boxes if box not in running]))
    return bodies
