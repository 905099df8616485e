"""Turn a document's pages into one text. PDFs and OCR both come this way."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from xihe.documents.boxes import Box, Page, usual_size
from xihe.documents.margins import without_margins
from xihe.documents.paragraphs import paragraphs
from xihe.documents.reading_order import lines_in_order
from xihe.documents.tables import with_ruled_tables


def join_pages(pages: Sequence[Page], note: Callable[[str], None]) -> str:
    pages = [page._replace(boxes=with_ruled_tables(page)) for page in _without_watermarks(pages, note)]
    lines: list[Box] = []
    for page in without_margins(pages):
        lines += lines_in_order(page.boxes, page.horizontals)
        # Text at an angle stands by itself after the page, like a table's row.
        lines += (line._replace(kind="table") for line in lines_in_order(page.turned))
    return "\n".join(paragraphs(lines))


def _without_watermarks(pages: Sequence[Page], note: Callable[[str], None]) -> list[Page]:
    """Level text is a watermark if it is pale or huge and lies over the body, or is pale, large and on every page.

    Text at an angle is one if it is pale, large or repeated.
    """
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
            has_words = re.search(r"[^\W\d]{2}|.{8}", box.text)  # the numbers on a chart's axis repeat too
            if has_words and (box.pale or box.size > 1.5 * size > 0 or turned[box.text] > 2):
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
