"""Turn a document's pages into one text, without running headers, footers and page numbers."""

import re
from collections.abc import Sequence
from itertools import takewhile

from xihe.data.characters import clean
from xihe.documents.reflow import close_gaps, join_lines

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
_DOT_LEADER = re.compile(r" ?(?:\. ?){7,}")
_NUMBERED_HEADING = re.compile(r"(?i)(?:chapter|section|part|article|lesson|question|step|table|figure|[图表]) ?\d+")


def join_pages(pages: Sequence[str]) -> str:
    bodies = _without_margins([[line.strip(" ") for line in clean(page).split("\n") if line] for page in pages])
    return close_gaps(join_lines("\n".join(_DOT_LEADER.sub(" | ", line) for body in bodies for line in body)))


def _signatures(line: str, page: int) -> set[str]:
    """Keys that match a header or footer across pages: the line, and the line with its page number as an offset."""
    signatures = {line}
    if not _NUMBERED_HEADING.fullmatch(line):
        for found in _PAGE_NUMBER.finditer(line):
            start, end = found.span(found.lastindex or 0)
            numeral = line[start:end].lower()
            if numeral.isdecimal() or numeral in _ROMAN:
                number = int(numeral) if numeral.isdecimal() else _ROMAN.index(numeral)
                signatures.add(f"{line[:start]}<{number - page}>{line[end:]}")
    return {"".join(signature.split()) for signature in signatures}


def _without_margins(pages: list[list[str]]) -> list[list[str]]:
    edges = [
        set().union(*(_signatures(line, page) for line in lines[:_DEPTH] + lines[-_DEPTH:]))
        for page, lines in enumerate(pages)
    ]

    def margin(page: int, lines: list[str]) -> int:
        """How many of the first `lines` repeat on nearby pages. Identical pages are ignored."""
        nearby = range(max(page - _REACH, 0), min(page + _REACH + 1, len(pages)))
        others = [edges[other] for other in nearby if pages[other] and pages[other] != pages[page]]

        def is_running(line: str) -> bool:
            signatures = _signatures(line, page)
            repeats = sum(bool(signatures & edge) for edge in others)
            return (
                repeats >= (2 if len(others) > 1 else 1) or line == str(page + 1) or bool(_PAGE_LABEL.fullmatch(line))
            )

        return len(list(takewhile(is_running, lines[:_DEPTH])))

    return [lines[margin(page, lines) : len(lines) - margin(page, lines[::-1])] for page, lines in enumerate(pages)]
