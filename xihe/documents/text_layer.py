"""From the characters of a PDF's page to boxes of text, with their spaces, superscripts and fractions."""

import re
import unicodedata
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise

import pypdfium2

from xihe.data.characters import WIDE, clean, is_garbled
from xihe.documents.boxes import RIGHT_TO_LEFT, Box, Page, Rule, runs_leftwards
from xihe.documents.chunking import SENTENCE_END
from xihe.documents.formulas import is_variable, signs_of_formulas, with_formulas_marked, with_katex_in_order
from xihe.documents.glyphs import Char, Frame, Glyph, read_drawings, read_glyphs, read_rules
from xihe.documents.inline import EQUATION, PICTURE
from xihe.documents.pictures import with_pictures_marked

_CHINESE = re.compile(f"[{WIDE}]")
# A font draws a character and its radical with one glyph, and often names the radical. NFKC does not undo these.
_RADICALS = str.maketrans(
    "⺟⺠⻁⻄⻅⻆⻉⻋⻑⻒⻓⻔⻘⻙⻚⻛⻜⻝⻢⻣⻤⻥⻦⻧⻨⻩⻪⻫⻬⻭⻮⻯⻰⻱⻲⻳⼾",
    "母民虎西见角贝车長镸长门青韦页风飞食马骨鬼鱼鸟卤麦黄黾斉齐歯齿竜龙龜亀龟户",
)
_ACCENTS = dict(
    zip(
        "´`¨ˆ˜˚ˇ¯˘˙˝¸˛\u20d7",
        "\u0301\u0300\u0308\u0302\u0303\u030a\u030c\u0304\u0306\u0307\u030b\u0327\u0328\u20d7",
        strict=True,
    )
)
_MIRRORED = str.maketrans("()[]{}<>«»", ")(][}{><»«")
_CHEMICAL_SUBSCRIPT = re.compile(r"([A-Z][a-z]?|\))_(\d+)(?!\^)")  # H2O and Ca(OH)2, as everyone types them
_TEX_SYMBOLS = re.compile(r"CM(?:MI|B?SY)|MS[AB]M")  # fonts in which a glyph with no name is not the letter of its code
_BOX_GAP, _CODE_GAP = 0.6, 0.8  # in ems. One space of a fixed-width font is 0.6.


def read_layer(page: pypdfium2.PdfPage, check_boxes: list[Glyph]) -> Page | None:
    """None if the text is garbled. The page is turned so that most of its text runs from left to right."""
    glyphs = read_glyphs(page) + check_boxes
    named = [glyph for glyph in glyphs if not glyph.style.is_extension]
    text = "".join(glyph.separator[-1:] + glyph.text for glyph in named)
    if is_garbled(text, sum(not glyph.is_mapped for glyph in named)) or re.search("[\ud800-\udfff]", text):
        return None
    glyphs = _with_vertical_text_turned(glyphs)
    # A watermark may have more characters than the page's text, but is seldom both dark and square to the page.
    angles = Counter(glyph.style.angle for glyph in glyphs if glyph.style.angle % 90 == 0 and not glyph.style.pale)
    upright = max(angles, key=angles.__getitem__, default=0)
    frames = {angle: Frame(page.get_bbox(), angle) for angle in {upright, *(glyph.style.angle for glyph in glyphs)}}
    horizontals, verticals = read_rules(page, frame := frames[upright])
    chars = [_char(glyph, frames[glyph.style.angle]) for glyph in glyphs]
    level = _with_accents([char for char in chars if char.style.angle == upright])
    level = _with_fractions(with_katex_in_order(level, horizontals), horizontals)
    level = with_formulas_marked(level, horizontals)
    level = with_pictures_marked(level, read_drawings(page, frame), verticals, frame.height)
    drawn = list(_boxes(level, horizontals, verticals))
    boxes = [box for box in drawn if box.right > 0 and box.left < frame.width and 0 < box.middle < frame.height]
    beyond_edge = sum(len(box.text) for box in drawn) - sum(len(box.text) for box in boxes)
    if all(box.kind == "code" for box in boxes) and _is_typewritten(text):
        boxes = [box._replace(kind="prose") for box in boxes]
    turned = list(_boxes([char for char in chars if char.style.angle != upright], [], []))
    equations = sum(char.text == EQUATION for char in level)
    return Page(boxes, frame.height, horizontals, verticals, turned, upright, equations, beyond_edge)


def _is_typewritten(text: str) -> bool:
    return len(re.findall(SENTENCE_END, text)) > len(re.findall(r"[{}=$#_<>]", text))


def _with_vertical_text_turned(glyphs: list[Glyph]) -> list[Glyph]:
    """In vertical Chinese the characters are upright, and each stands under the last."""
    stacked: set[int] = set()
    for at, (a, b) in enumerate(pairwise(glyphs)):
        if a.style.angle == 0 and abs(b.x - a.x) < a.style.size / 3 and 0 < a.y - b.y < 1.5 * a.style.size:
            stacked.update((at, at + 1))
    chinese = {at for at, glyph in enumerate(glyphs) if _CHINESE.match(glyph.text)}
    if len(chinese & stacked) <= max(0.7 * len(chinese), 10):  # a narrow cell of a table stacks a few too
        return glyphs
    return [
        glyph._replace(style=glyph.style._replace(angle=270)) if at in stacked else glyph
        for at, glyph in enumerate(glyphs)
    ]


def _char(glyph: Glyph, frame: Frame) -> Char:
    left, baseline = frame.place(glyph.x, glyph.y)
    right = left + 1.5 * glyph.style.size  # the bounds of a slanted character say little
    if frame.angle % 90 == 0:
        left, right = sorted((frame.place(*glyph.bounds[:2])[0], frame.place(*glyph.bounds[2:])[0]))
    top, bottom = baseline - glyph.ink[0], baseline + glyph.ink[1]
    is_named = glyph.is_mapped or glyph.text == "-"  # the hook of ↩, on a wrapped line of code
    text = glyph.text if is_named or not _TEX_SYMBOLS.search(glyph.style.font) else EQUATION
    return Char(text, left, right, baseline, glyph.separator, glyph.style, top, bottom)


def _with_accents(chars: list[Char]) -> list[Char]:
    """TeX draws an accent and its letter apart, and pdfium may put the rest of the line between them."""
    placed = set()
    for at, accent in enumerate(chars):
        if accent.text in _ACCENTS:
            centre = (accent.left + accent.right) / 2
            for index in range(max(at - 150, 0), min(at + 3, len(chars))):
                char = chars[index]
                is_level = -0.2 < (char.baseline - accent.baseline) / char.style.size < 0.4
                if index != at and char.text.isalpha() and char.left < centre < char.right and is_level:
                    separator = accent.separator if index == at + 1 else char.separator
                    text = char.text.replace("ı", "i") + _ACCENTS[accent.text]
                    chars[index] = char._replace(text=text, separator=separator)
                    placed.add(at)
                    break
    return [char for at, char in enumerate(chars) if at not in placed]


def _is_within(char: Char, rule: Rule) -> bool:
    return rule.start < (char.left + char.right) / 2 < rule.end


def _with_fractions(chars: list[Char], horizontals: list[Rule]) -> list[Char]:
    """Write as a/b what stands centred over and under a short rule, beside other text."""

    def side(start: int, step: int, bar: Rule) -> list[Char]:
        at = start
        while 0 <= at < len(chars):
            char = chars[at]
            if not (_is_within(char, bar) and 0 < step * (char.baseline - bar.at) < 1.6 * chars[start].style.size):
                break
            at += step
        found = chars[start:at] if step > 0 else chars[at + 1 : start + 1]
        is_centred = found and abs(found[0].left + found[-1].right - bar.start - bar.end) < found[0].style.size
        return found if is_centred else []

    chars, heights, at = list(chars), [rule.at for rule in horizontals], 1
    while at < len(chars):
        for bar in horizontals[bisect(heights, chars[at - 1].baseline) : bisect(heights, chars[at].baseline)]:
            if not ((over := side(at - 1, -1, bar)) and (under := side(at, 1, bar))):
                continue
            start, end = at - len(over), at + len(under)
            around = chars[max(start - 1, 0) : start] + chars[end : end + 1]
            beside = [
                char
                for char in around
                if 0 < char.baseline - bar.at < char.style.size / 2
                and max(bar.start - char.right, char.left - bar.end) < char.style.size
            ]
            is_alone = all(abs(char.baseline - bar.at) > 1.6 * char.style.size for char in around)
            is_number = len(over + under) < 7 and all(char.text.isdecimal() for char in over + under)
            if not beside and (any(map(is_variable, over + under)) or (is_alone and is_number)):  # and no total
                beside = [over[0]._replace(baseline=bar.at + over[0].style.size / 4)]
            if (
                beside
                and bar.end - bar.start < max(p[-1].right - p[0].left for p in (over, under)) + over[0].style.size
            ):
                parts = (_box(part, 0, []).text for part in (over, under))
                text = "/".join(part if re.fullmatch(r"[\d.]+|\w", part) else f"({part})" for part in parts)
                inner = [r for r in horizontals if r != bar and bar.start - 1 < r.start and r.end < bar.end + 1]
                is_nested = any(over[0].top < rule.at < under[-1].bottom for rule in inner)
                text = EQUATION if is_nested or signs_of_formulas(over + under, inner) else f" {text} "
                chars[start:end] = [beside[0]._replace(text=text, left=bar.start, right=bar.end)]
                at = start
                break
        at += 1
    return chars


def _boxes(chars: list[Char], horizontals: list[Rule], verticals: list[Rule]) -> Iterator[Box]:
    """A box is what was drawn in one go on a line, up to a wide gap or a table's rule."""
    runs: list[list[Char]] = []
    start = end = 0.0
    for char in chars:
        if runs and not _is_apart(runs[-1][-1], char, max(char.left - end, start - char.right), verticals):
            runs[-1].append(char)
            start, end = min(start, char.left), max(end, char.right)
        else:
            runs.append([char])
            start, end = char.left, char.right
    return (box for order, run in enumerate(runs) if (box := _box(run, order, horizontals)).text)


def _is_apart(last: Char, char: Char, gap: float, verticals: list[Rule]) -> bool:
    smaller, em = sorted((last.style.size, char.style.size))
    if (last.style.angle, last.style.pale) != (char.style.angle, char.style.pale) or em > 2.2 * smaller:
        return True
    goes_back = char.left < last.left - em / 10 and gap < -0.4 * em and smaller > 0.9 * em
    if goes_back and abs(char.baseline - last.baseline) < em / 10 and (char.text.isalnum() or last.text.isalnum()):
        return True  # printed over what ran out of the cell before
    widest = _CODE_GAP if last.style.fixed_width and char.style.fixed_width else _BOX_GAP
    if gap > widest * em or abs(char.baseline - last.baseline) > 0.75 * em:
        return True
    return abs(char.left - last.right) > em / 10 and any(
        min(last.right, char.left - 0.7 * em) - 1 < at < char.left + 1 and start < char.baseline < end
        for at, start, end in verticals
    )


def _box(run: list[Char], order: int, horizontals: list[Rule]) -> Box:
    largest = max(char.style.size for char in run)
    full_size = [char for char in run if char.style.size > 0.9 * largest]
    main = full_size[len(full_size) // 2]
    size, left, right = main.style.size, min(char.left for char in run), max(char.right for char in run)
    strikes = [
        rule
        for rule in horizontals
        if 0.2 < (main.baseline - rule.at) / size < 0.45 and left - size / 3 < rule.start < rule.end < right + size / 3
    ]

    def mark(char: Char) -> str:
        if char.style.size < 0.9 * size and abs(rise := main.baseline - char.baseline) > size / 10:
            return "^" if rise > size / 5 else "_" if rise < 0 else ""
        is_fraction = char.text.startswith((" ", EQUATION))  # whose own bar is such a rule
        return "~~" if not is_fraction and any(_is_within(char, rule) for rule in strikes) else ""

    marks = list(map(mark, run))
    for at, (before, char) in enumerate(pairwise(run), 1):
        if marks[at - 1] in ("^", "_") and char.style.size < 0.9 * before.style.size:
            marks[at] = marks[at - 1]  # an exponent's own exponent or subscript
    text, last_mark = "", ""
    for marked, group in groupby(
        zip(marks, run, _spelled(run, size, horizontals), strict=True), key=lambda item: item[0]
    ):
        _, chars, letters = zip(*group, strict=True)
        part = _with_mark(_box(list(chars), 0, []).text if marked in ("^", "_") else "".join(letters), marked)
        text += " " * (last_mark == "^" and part[:1].isalnum()) + part
        last_mark = marked
    if RIGHT_TO_LEFT.search(text):
        text = _in_logical_order(text)
    text = _CHEMICAL_SUBSCRIPT.sub(r"\1\2", text) if "_" in marks else text
    text = unicodedata.normalize("NFC", clean(re.sub(" +", " ", text).translate(_RADICALS)))
    latin = [char for char in run if char.text.isascii()]
    is_code = bool(latin) and all(char.style.fixed_width for char in latin)
    top, bottom = main.baseline - 0.8 * size, main.baseline + 0.2 * size
    fonts = Counter(char.style.font for char in run)
    font = max(fonts, key=fonts.__getitem__)
    return Box(left, top, right, bottom, text, size, order, "code" if is_code else "prose", main.style.pale, font)


def _spelled(run: list[Char], size: float, horizontals: list[Rule]) -> list[str]:
    """Each character with the space before it. pdfium's own guess is wrong in justified Chinese and by superscripts."""
    letters = [run[0].text]
    underscores = [rule for rule in horizontals if abs(rule.at - run[0].baseline) < size / 10]
    for before, char in pairwise(run):
        gap = (char.left - before.right) / size
        if before.text == "\u0338" or (before.text + char.text in ("/∈", "∈/") and gap < -0.2):
            letters[-1:] = letters[-1][:-1], char.text.replace("/", "∈") + "\u0338"  # TeX's \not
        elif any(before.right - 1 < rule.start < rule.end < char.left + 1 for rule in underscores):
            letters.append("_" + char.text)
        elif _CHINESE.match(before.text) and _CHINESE.match(char.text):
            letters.append(" " * (gap > 0.45) + char.text)
        elif (
            abs(before.style.size - char.style.size) > size / 10
            or char.separator == "\r\n"
            or before.text in (EQUATION, PICTURE)
        ):
            letters.append(" " * (gap > 0.15) + char.text)
        else:
            letters.append(" " * bool(char.separator) + char.text)
    return letters


def _in_logical_order(text: str) -> str:
    """`text` is spelled from left to right, as numbers and Latin words are within Hebrew and Arabic."""
    letter = RIGHT_TO_LEFT.pattern
    if not runs_leftwards(text):
        return re.sub(f"{letter}(?: ?{letter})*", lambda found: found[0][::-1], text)
    word = r"[\dA-Za-z]+(?:(?:[.,:/@_-]+|(?<=[A-Za-z]) )[\dA-Za-z]+)*%?"
    return "".join(reversed(re.findall(f"{word}|.", text.translate(_MIRRORED))))


def _with_mark(text: str, mark: str) -> str:
    """10³ is not 103, and a price that is struck out is not the price."""
    if mark == "~~":
        return re.sub(r"\S.*", r"~~\g<0>~~", text)
    if not mark or re.fullmatch(r"st|nd|rd|th|TM|\W*", text := text.strip()):
        return text
    return mark + (text if re.fullmatch(r"[-+−–]?(?:[^\W_]|\.)+|\[.*\]|\(.*\)", text) else f"({text})")
