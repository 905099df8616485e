"""Join the lines that a column's width broke, by where they end. Code and table rows keep their lines."""

import re
from collections.abc import Iterator
from itertools import pairwise

from xihe.data.characters import width
from xihe.documents.boxes import Box, usual_size
from xihe.documents.chunking import SENTENCE_END
from xihe.documents.listings import with_code_indented, with_steps_kept
from xihe.documents.reflow import DOT_LEADER, FINISHED, ITEM, close_gaps, mend_words, up_to_next, vocabulary

_NARROWEST_COLUMN = 16  # in Latin letters
_SURELY_PROSE = 60  # a full line this long was wrapped, even with no punctuation near it
_LONGEST_ASIDE = 60  # lines of footnotes, tables and captions that may stand inside a sentence
_CAPTION = re.compile(r"(?i:table|figure|fig\.|[图表]) ?(?:\d+(?:[.-]\d+)*[:.： ]|[IVX]+[:.])")
_FIELD = re.compile(r"[A-Z][\w -]{0,20}: |\w{1,6}：")
_PUNCTUATION = re.compile(f"{SENTENCE_END}|，|[a-z], ")


def paragraphs(lines: list[Box]) -> Iterator[str]:
    """`lines` are a document's, in reading order. A footnote inside a sentence is put after its paragraph."""
    return (line.text for line in with_steps_kept(_joined(list(with_code_indented(lines)))))


def _joined(lines: list[Box]) -> Iterator[tuple[Box, bool]]:
    """Each paragraph in the place of its first line, and whether that is its only one."""
    words = vocabulary("\n".join(line.text for line in lines))
    body_size = usual_size(lines)
    joined: set[int] = set()
    for first, line in enumerate(lines):
        if first in joined:
            continue
        at, pieces = first, [line.text]
        while line.kind == "prose" and (after := _continuation(lines, at, body_size, is_first=at == first)):
            if after in joined:
                break
            following = lines[after].text.lstrip()
            pieces[-1:] = up_to_next(pieces[-1], following, words), following
            joined.add(at := after)
        text = mend_words("".join(pieces), words)
        text = text if line.kind == "code" else close_gaps(DOT_LEADER.sub(" | ", text))
        yield line._replace(text=text), at == first


def _continuation(lines: list[Box], at: int, body_size: float, is_first: bool) -> int | None:
    """The line on which the paragraph of lines[at] goes on."""
    line, has_turned = lines[at], False
    for index in range(at + 1, min(at + _LONGEST_ASIDE, len(lines))):
        after = lines[index]
        has_turned |= after.top < lines[index - 1].top  # to another column or page
        is_small = after.size < 0.88 * min(line.size, body_size)
        if not (after.kind == "table" or is_small or (has_turned and _CAPTION.match(after.text))):
            break
    else:
        return None
    text = after.text.lstrip()
    if (
        abs(after.size / line.size - 1) > 0.12
        or ITEM.match(text)
        or text.startswith("^")
        or DOT_LEADER.search(line.text)
    ):
        return None
    if after.kind == "code" and (has_turned or "\n" in text):
        return None
    near = [other for other in lines[max(at - 4, 0) : at + 5] if other.left < line.right and line.left < other.right]
    if not has_turned and (index > at + 1 or _is_set_off(line, after, near)):
        return None
    if _FIELD.match(text) and _FIELD.match(line.text):
        return None

    # The column's right edge is where the nearby lines end. One may overshoot it, with an address that cannot break.
    ends = sorted(other.right for other in near if other.kind == "prose" and other.size < 1.12 * line.size) or [0]
    is_justified = sum(abs(end - line.right) < line.size / 4 for end in ends) > 2
    next_word = re.match(r"[!-~]*", text)[0]  # type: ignore[index]  # the pattern matches everywhere
    room = 0 if is_justified else ends[-1] - line.right - (len(next_word) + 1) * after.column_width
    if FINISHED.search(line.text):
        is_indented = after.left - line.left > line.size / 2 and not ITEM.match(line.text)
        is_full = room < line.size / 2 and (not is_first or (is_justified and width(line.text) >= 40))
        is_break = has_turned or is_indented or after.kind == "code" or line.text[-1] in ":："
        return index if is_full and not is_break else None
    share = 0.25 if text[0].islower() else 0.15  # of the column, that may be left empty
    if room > max(2 * line.size, share * (ends[-1] - line.left)) or width(line.text + next_word) < _NARROWEST_COLUMN:
        return None
    if width(line.text) >= _SURELY_PROSE:
        return index
    # A list's longest line looks full too, and so does each line of verse.
    if not is_justified and line.edge - ends[-1] > (line.edge - line.left) / 3:
        return None
    runs_on = not is_first or not text[0].isupper() or is_justified or _PUNCTUATION.search(line.text)
    is_verse = width(line.text) < 28 and line.text.endswith("，")
    return index if runs_on and not is_verse and any(_PUNCTUATION.search(other.text) for other in near) else None


def _is_set_off(line: Box, after: Box, near: list[Box]) -> bool:
    """Is there more room between the two than between the lines around them?"""
    steps = [b.top - a.top for a, b in pairwise(near) if b.top > a.middle and abs(a.size / line.size - 1) < 0.1]
    slack = 0.25 if FINISHED.search(line.text) else 0.6  # a superscript pushes lines apart
    return after.top - line.top > min([*steps, 2.2 * line.size]) + slack * line.size
