"""Mark the small pictures and drawings that stand for words in a PDF: a pasted formula, or a tick in a table's cell."""

from bisect import bisect
from collections.abc import Sequence
from statistics import median

from xihe.documents.boxes import Rule
from xihe.documents.glyphs import Char, Drawing
from xihe.documents.inline import PICTURE

_TALLEST = 3.5  # in ems. A taller one is a figure.
_MOST_LABELS = 40  # characters on a figure. With more it is the text's background.
_MOST_PIECES = 1000  # on a page. More are a chart.


def with_pictures_marked(
    chars: list[Char], drawings: Sequence[Drawing], verticals: Sequence[Rule], page_height: float
) -> list[Char]:
    """`chars` are in the order of drawing."""
    if not chars or not 0 < len(drawings) < _MOST_PIECES:
        return chars
    em = median(char.style.size for char in chars)
    by_height = sorted(range(len(chars)), key=lambda at: chars[at].baseline)
    baselines = [chars[at].baseline for at in by_height]

    def level_with(drawing: Drawing) -> list[int]:
        return by_height[bisect(baselines, drawing.top) : bisect(baselines, drawing.bottom + 0.6 * em)]

    def is_background(drawing: Drawing) -> bool:
        over = sum(drawing.left < (chars[at].left + chars[at].right) / 2 < drawing.right for at in level_with(drawing))
        return over > (_MOST_LABELS if drawing.bottom - drawing.top > _TALLEST * em else 0)

    def is_stray(drawing: Drawing) -> bool:
        """As small as a letter, but on no line of text: a chart's point, or an arrow's head."""
        left, top, right, bottom = drawing
        is_level = any(abs(chars[at].baseline - em / 3 - (top + bottom) / 2) < 0.75 * em for at in level_with(drawing))
        return max(right - left, bottom - top) < em and not is_level

    pictures = _joined([drawing for drawing in drawings if not is_background(drawing)], 1.5 * em)
    strays = [picture for picture in pictures if is_stray(picture)]
    marks: dict[int, list[Char]] = {}  # by the character that they come before
    for picture in pictures:
        left, top, right, bottom = picture
        if not em / 4 < bottom - top < _TALLEST * em or right - left < em / 4 or is_background(picture):
            continue
        if any(abs(stray.left - left) < 20 * em and abs(stray.top - top) < 6 * em for stray in strays):
            continue
        line = sorted(level_with(picture), key=lambda at: chars[at].left)
        before, after = [at for at in line if chars[at].left < left], [at for at in line if chars[at].left >= left]
        room_before = left - chars[before[-1]].right if before else float("inf")
        room_after = chars[after[0]].left - right if after else float("inf")
        walls = [rule.at for rule in verticals if rule.start < (top + bottom) / 2 < rule.end]
        is_walled = any(0 < left - at < room_before for at in walls)
        is_walled &= any(0 < at - right < room_after for at in walls)
        is_in_row = (  # of a table with no rules: a name stands before it, and a heading above
            room_after > 2 * em
            and 0.1 < top / page_height < 0.9
            and sum(chars[at].text.isalpha() for at in before) > 1
            and any(char.baseline < top and char.left < right and left < char.right for char in chars)
        )
        if before and (room_before < 0.9 * em or is_in_row or (is_walled and not after)):
            at, beside = before[-1] + 1, before[-3:]
        elif after and (is_walled or (room_after < em and _goes_on(chars, after[0], picture))):
            at, beside = after[0], after[:3]
        else:
            continue
        like = max((chars[index] for index in beside), key=lambda char: char.style.size)
        marks.setdefault(at, []).append(like._replace(text=PICTURE, left=left, right=right, separator="\r\n"))
    return [char for at in range(len(chars) + 1) for char in [*marks.get(at, []), *chars[at : at + 1]]]


def _goes_on(chars: list[Char], at: int, picture: Drawing) -> bool:
    """Does it open a line, under the text of the line before? A bullet is narrower, and an icon stands aside."""
    em = chars[at].style.size
    return picture.right - picture.left > 1.5 * em and any(
        0 <= picture.top - char.baseline < 1.5 * em and char.left < picture.left + em / 2 < char.right + em / 2
        for char in chars[max(at - 200, 0) : at]
    )


def _joined(pieces: list[Drawing], gap: float) -> list[Drawing]:
    """A formula in outlines is drawn a symbol at a time."""
    pictures: list[Drawing] = []
    for piece in sorted(pieces):
        near = [p for p in pictures if p.right > piece.left - gap and piece.top < p.bottom and p.top < piece.bottom]
        lefts, tops, rights, bottoms = zip(piece, *near, strict=True)
        pictures = [picture for picture in pictures if picture not in near]
        pictures.append(Drawing(min(lefts), min(tops), max(rights), max(bottoms)))
    return sorted(pictures)
