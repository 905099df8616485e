"""Remove running headers, footers and page numbers: what recurs in the pages' margins, and nothing in their bodies."""

import re
from itertools import pairwise

from xihe.documents.boxes import Box, Page, Row, flatten, gap_between, rows_of, usual_size
from xihe.documents.inline import EQUATION

_MARGIN, _NUMBER_MARGIN = 0.1, 0.2  # of the page's height. LaTeX sets its page numbers far from the edge.
_DEPTH = 3  # lines at each end of a page that may be margin
_REACH = 4  # pages each way: headers alternate between left and right pages, and change with the chapter
_LONGEST_CHAPTER = 50  # pages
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


def without_margins(pages: list[Page]) -> list[Page]:
    margins, bodies = _Margins(pages), []
    for number, page in enumerate(pages):
        running = set(flatten(row for row in margins.rows[number] if margins.is_running(row, number)))
        bodies.append(page._replace(boxes=[box for box in page.boxes if box not in running]))
    return bodies


class _Margins:
    def __init__(self, pages: list[Page]) -> None:
        self.pages = pages
        self.body_size = usual_size(box for page in pages for box in page.boxes)
        self.rows = [_outer_rows(page) for page in pages]
        self.texts = [[box.text for box in page.boxes] for page in pages]
        self.headings = [
            _letters("".join(box.text for box in page.boxes if box.size > 1.1 * self.body_size)) for page in pages
        ]

    def is_running(self, row: Row, number: int) -> bool:
        if (size := max(box.size for box in row)) > 1.3 * self.body_size:  # a title
            return False
        if any(EQUATION in box.text for box in row):
            return False
        is_numbered = any(self._is_page_number(box, row, number) for box in row)
        if _from_edge(row[0], self.pages[number]) > _MARGIN:
            # A page number is alone, or far from the header beside it. That of a numbered heading is not.
            return is_numbered and (len(row) == 1 or any(b.left - a.right > 4 * size for a, b in pairwise(row)))
        return is_numbered or all(
            self._repeats(box, _signatures(box.text, number), number) or self._quotes_a_heading(box, number)
            for box in row
        )

    def _is_page_number(self, box: Box, row: Row, number: int) -> bool:
        if _PAGE_LABEL.fullmatch(box.text) or (len(row) == 1 and box.text == str(number + 1)):
            return True
        counting = _signatures(box.text, number) - {"".join(box.text.split())}
        return bool(_BARE_NUMBER.fullmatch(box.text)) and self._repeats(box, counting, number)

    def _nearby(self, number: int) -> list[int]:
        """Without blank pages, and copies of this one."""
        nearby = range(max(number - _REACH, 0), min(number + _REACH + 1, len(self.pages)))
        return [other for other in nearby if self.texts[other] and self.texts[other] != self.texts[number]]

    def _bodies_level_with(self, box: Box, number: int) -> int:
        """How many nearby pages have their body at this height, which is then no margin."""
        count = 0
        for other in self._nearby(number):
            page, outer = self.pages[other], flatten(self.rows[other])
            height = box.middle / self.pages[number].height * page.height
            count += any(abs(b.middle - height) < b.size and b not in outer for b in page.boxes)
        return count

    def _repeats(self, box: Box, keys: set[str], number: int) -> bool:
        height, others = box.middle / self.pages[number].height, self._nearby(number)
        count = sum(
            any(
                abs(b.middle / self.pages[other].height - height) < 0.02 and keys & _signatures(b.text, other)
                for b in flatten(self.rows[other])
            )
            for other in others
        )
        is_enough = count > 1 or len(others) < 3 or len(self.pages) <= 2 * _REACH
        return is_enough and count > self._bodies_level_with(box, number)

    def _quotes_a_heading(self, box: Box, number: int) -> bool:
        """A header that names the section changes too often to repeat. Nothing is lost with it."""
        if (
            box.size > 1.05 * self.body_size
            or re.search("[a-z][.]$|。$", box.text)
            or self._bodies_level_with(box, number)
        ):
            return False
        name, earlier = _letters(box.text), self.headings[max(number - _LONGEST_CHAPTER, 0) : number + 1]
        return len(name) > 1 and any(name in headings for headings in earlier)


def _letters(text: str) -> str:
    return re.sub(r"chapter|[\W_]", "", text.lower())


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


def _outer_rows(page: Page) -> list[Row]:
    """The rows near the top and the bottom that white space or small print sets off from the body."""
    rows = rows_of(page.boxes)
    gaps = [gap_between(above, below) for above, below in pairwise(rows)]
    usual_gap = max(sorted(gaps)[len(gaps) // 4], 0) if len(gaps) > 2 else 0
    outer = []
    for inward, gaps_inward in ((rows, gaps), (rows[::-1], gaps[::-1])):
        depth = 0
        for count, (row, gap) in enumerate(zip(inward[:_DEPTH], [*gaps_inward, page.height], strict=False), 1):
            if _from_edge(row[0], page) > (_MARGIN if row[0].kind == "table" else _NUMBER_MARGIN):
                break
            is_small_print = count == 1 < len(rows) and row[0].size < 0.8 * usual_size(page.boxes)
            if (
                gap > usual_gap + row[0].size / 3
                or is_small_print
                or any(_PAGE_LABEL.fullmatch(box.text) for box in row)
            ):
                depth = count
        outer += inward[:depth]
    return outer


def _from_edge(box: Box, page: Page) -> float:
    return min(box.middle, page.height - box.middle) / page.height
