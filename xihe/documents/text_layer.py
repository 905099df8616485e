"""A PDF page's own text and ruled lines, with their places, as pdfium gives them."""

import ctypes
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby, pairwise, product
from typing import NamedTuple

import pypdfium2
from pypdfium2 import raw as pdfium

from xihe.data.characters import WIDE, clean, is_garbled
from xihe.documents.boxes import Box, Page, Rule
from xihe.documents.chunking import SENTENCE_END

_FIXED_WIDTH_FONT = re.compile(r"(?i)mono(?!type)|courier|consol|menlo|monaco|typewriter|(?<!uni)code|(?:cm|sf|tx)tt")
_CHINESE = re.compile(f"[{WIDE}]")
# A font draws a character and its radical with one glyph, and often names the radical. NFKC does not undo these.
_RADICALS = str.maketrans(
    "⺟⺠⻁⻄⻅⻆⻉⻋⻑⻒⻓⻔⻘⻙⻚⻛⻜⻝⻢⻣⻤⻥⻦⻧⻨⻩⻪⻫⻬⻭⻮⻯⻰⻱⻲⻳⼾",
    "母民虎西见角贝车長镸长门青韦页风飞食马骨鬼鱼鸟卤麦黄黾斉齐歯齿竜龙龜亀龟户",
)
_WORD_GAP, _BOX_GAP, _CODE_GAP = 0.2, 0.6, 0.8  # in ems. One space of a fixed-width font is 0.6.
_THICKEST_RULE = 3  # in points


class Style(NamedTuple):
    size: float
    angle: int  # in degrees, anticlockwise
    font: str
    fixed_width: bool
    pale: bool


class Char(NamedTuple):
    text: str
    left: float
    right: float
    baseline: float
    after_space: bool
    style: Style


def read_layer(page: pypdfium2.PdfPage) -> Page | None:
    """None if the text is garbled. The page is turned so that most of its text runs from left to right."""
    _widen_blank_text(page)
    with closing(page.get_textpage()) as layer:
        glyphs = list(_glyphs(layer))
        unmapped = sum(pdfium.FPDFText_HasUnicodeMapError(layer.raw, at) == 1 for at in range(layer.count_chars()))
    text = "".join(" " * glyph.after_space + glyph.text for glyph in glyphs)
    if is_garbled(text, unmapped) or re.search("[\ud800-\udfff]", text):
        return None
    if _is_written_downwards(glyphs):
        glyphs = [glyph._replace(style=glyph.style._replace(angle=270)) for glyph in glyphs]
    # A watermark may have more characters than the page's text, but is seldom both dark and square to the page.
    angles = Counter(glyph.style.angle for glyph in glyphs if glyph.style.angle % 90 == 0 and not glyph.style.pale)
    upright = max(angles, key=angles.__getitem__, default=0)
    frame = _Frame(page.get_bbox(), upright)
    horizontals, verticals = _rules(page, frame)
    level, turned = [], []
    for order, run in enumerate(_runs(glyphs, frame, verticals)):
        is_level = run[0].style.angle == upright
        box = _box(run, order, horizontals if is_level else [])
        if box.text and not is_level:
            turned.append(box)
        elif box.text and box.right > 0 and box.left < frame.width and 0 < box.middle < frame.height:
            level.append(box)
    if all(box.kind == "code" for box in level) and _is_typewritten(text):
        level = [box._replace(kind="prose") for box in level]
    return Page(level, frame.height, horizontals, verticals, turned)


def _widen_blank_text(page: pypdfium2.PdfPage) -> None:
    """pdfium skips text of no width, as a lone character is if this machine lacks its font. An outline gives it one."""
    for text in page.get_objects([pdfium.FPDF_PAGEOBJ_TEXT]):
        left, _, right, _ = text.get_bounds()
        if right - left < 0.01:
            pdfium.FPDFTextObj_SetTextRenderMode(text.raw, pdfium.FPDF_TEXTRENDERMODE_STROKE)
            pdfium.FPDFPageObj_SetStrokeWidth(text.raw, 1)
            text.transform(pypdfium2.PdfMatrix())  # which measures it again


def _is_typewritten(text: str) -> bool:
    return len(re.findall(SENTENCE_END, text)) > len(re.findall(r"[{}=$#_<>]", text))


class _Frame:
    """From a PDF's coordinates to ones in which text at `angle` runs to the right, from the page's top left corner."""

    def __init__(self, bounds: tuple[float, ...], angle: int) -> None:
        self.bounds, self.angle = bounds, angle
        self.cos, self.sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        self.left = self.top = 0.0
        xs, ys = zip(*(self.place(x, y) for x, y in product(bounds[::2], bounds[1::2])), strict=True)
        self.left, self.top, self.width, self.height = min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)

    def place(self, x: float, y: float) -> tuple[float, float]:
        return x * self.cos + y * self.sin - self.left, x * self.sin - y * self.cos - self.top


class _Glyph(NamedTuple):
    text: str
    x: float  # of its origin, in the PDF's coordinates
    y: float
    bounds: tuple[float, float, float, float]
    after_space: bool
    style: Style


def _glyphs(layer: pypdfium2.PdfTextPage) -> Iterator[_Glyph]:
    """In the order of drawing. Text printed over itself, to look bold, comes once."""
    styles: dict[int | None, Style] = {}  # by the address of the text object, which is one string in one font
    seen = defaultdict(list)  # by character, and square of 8 points
    x, y, after_space = ctypes.c_double(), ctypes.c_double(), False
    for index, text in _characters(layer):
        if text.isspace():
            after_space = True
            continue
        owner = pdfium.FPDFText_GetTextObject(layer.raw, index)
        if (address := ctypes.cast(owner, ctypes.c_void_p).value) not in styles:
            styles[address] = _style(layer, index)
        pdfium.FPDFText_GetCharOrigin(layer.raw, index, x, y)
        glyph = _Glyph(text, x.value, y.value, layer.get_charbox(index, loose=True), after_space, styles[address])
        if text.isdecimal() and glyph.style.angle == 0 and layer.get_charbox(index)[1] > y.value + glyph.style.size / 4:
            # A font's own superscript stands on the baseline, and is raised within its glyph.
            small = glyph.style._replace(size=0.7 * glyph.style.size)
            glyph = glyph._replace(y=y.value + glyph.style.size / 3, style=small)
        left, bottom, near = *glyph.bounds[:2], min(glyph.style.size / 10, 4)
        copies = seen[text, left // 8, bottom // 8]
        if not any(other != address and math.dist(place, (left, bottom)) < near for other, place in copies):
            for across, up in {((left + dx) // 8, (bottom + dy) // 8) for dx in (-near, near) for dy in (-near, near)}:
                seen[text, across, up].append((address, (left, bottom)))
            yield glyph
        after_space = False


def _characters(layer: pypdfium2.PdfTextPage) -> Iterator[tuple[int, str]]:
    """pdfium counts in UTF-16, and writes a hyphen at a line's end as U+0002."""
    units = "".join(chr(min(pdfium.FPDFText_GetUnicode(layer.raw, at), 0x10FFFF)) for at in range(layer.count_chars()))
    for found in re.finditer("(?s)[\ud800-\udbff][\udc00-\udfff]|.", units):
        text = found[0] if len(found[0]) == 1 else found[0].encode("utf-16", "surrogatepass").decode("utf-16")
        is_hyphen = text in "\x02\xad" and pdfium.FPDFText_IsHyphen(layer.raw, found.start())
        yield found.start(), "-" if is_hyphen else text


def _style(layer: pypdfium2.PdfTextPage, index: int) -> Style:
    matrix, name, flags = pdfium.FS_MATRIX(), ctypes.create_string_buffer(128), ctypes.c_int()
    red, green, blue, alpha = (ctypes.c_uint(value) for value in (0, 0, 0, 255))
    pdfium.FPDFText_GetMatrix(layer.raw, index, matrix)
    pdfium.FPDFText_GetFontInfo(layer.raw, index, name, len(name), flags)
    pdfium.FPDFText_GetFillColor(layer.raw, index, red, green, blue, alpha)
    size = pdfium.FPDFText_GetFontSize(layer.raw, index)
    angle = round(math.degrees(math.atan2(matrix.b * size, matrix.a * size))) % 360
    if abs(angle - (square := round(angle / 90) * 90)) <= 5:  # the text layer of a scan follows its skew
        angle = square % 360
    size = abs(size) * math.hypot(matrix.c, matrix.d)
    if size < 2:  # a Type 3 font has units of its own
        _, bottom, _, top = layer.get_charbox(index, loose=True)
        size = max(1.4 * (top - bottom), 2)
    ink = (1 - (red.value + green.value + blue.value) / 765) * alpha.value / 255
    font = name.value.decode(errors="replace")
    return Style(size, angle, font, bool(flags.value & 1 or _FIXED_WIDTH_FONT.search(font)), ink < 0.42)


def _is_written_downwards(glyphs: list[_Glyph]) -> bool:
    """Vertical Chinese: the characters are upright, and each stands under the last."""
    return len(glyphs) / 2 < sum(
        abs(b.x - a.x) < a.style.size / 4 and 0 < a.y - b.y < 1.5 * a.style.size and bool(_CHINESE.match(a.text))
        for a, b in pairwise(glyphs)
        if a.style.angle == 0
    )


def _runs(glyphs: list[_Glyph], frame: _Frame, verticals: list[Rule]) -> Iterator[list[Char]]:
    """Characters that were drawn one after another on a line, up to a wide gap or a table's rule."""
    for (angle, _), group in groupby(glyphs, key=lambda glyph: (glyph.style.angle, glyph.style.pale)):
        place = _Frame(frame.bounds, angle).place
        run: list[Char] = []
        start = end = 0.0
        for text, x, y, bounds, after_space, style in group:
            left, baseline = place(x, y)
            right = left + 1.5 * style.size  # the bounds of a slanted character say little
            if angle % 90 == 0:
                left, right = sorted((place(*bounds[:2])[0], place(*bounds[2:])[0]))
            char = Char(text, left, right, baseline, after_space, style)
            if run and _is_apart(run[-1], char, max(left - end, start - right), verticals if angle == frame.angle else []):
                yield run
                run = []
            start, end = (min(start, left), max(end, right)) if run else (left, right)
            run.append(char)
        yield run


def _is_apart(last: Char, char: Char, gap: float, verticals: list[Rule]) -> bool:
    em = max(last.style.size, char.style.size)
    if gap > (_CODE_GAP if last.style.fixed_width and char.style.fixed_width else _BOX_GAP) * em:
        return True
    if abs(char.baseline - last.baseline) > 0.65 * em:
        return True
    return abs(char.left - last.right) > _WORD_GAP * em and any(
        min(last.right, char.left) - em / 2 < at < char.left + 1 and start < char.baseline < end
        for at, start, end in verticals
    )


def _box(run: list[Char], order: int, horizontals: list[Rule]) -> Box:
    sizes = Counter(char.style.size for char in run)
    size = max(size for size, count in sizes.items() if count >= len(run) / 5 or count == max(sizes.values()))
    main = next(char for char in run if char.style.size == size)
    left, right = min(char.left for char in run), max(char.right for char in run)
    strikes = [
        rule
        for rule in horizontals
        if 0.2 < (main.baseline - rule.at) / size < 0.45 and left - size < rule.start < rule.end < right + size
    ]

    def markup(char: Char) -> str:
        if char.style.size < 0.9 * size and main.baseline - char.baseline > 0.2 * size:
            return "raised"
        return "struck" if any(start < (char.left + char.right) / 2 < end for _, start, end in strikes) else ""

    def is_space(before: Char, char: Char) -> bool:
        """pdfium sees spaces in justified Chinese and after superscripts, so there the gap decides."""
        gap = (char.left - before.right) / size
        if _CHINESE.match(before.text) and _CHINESE.match(char.text):
            return gap > 0.45
        if before.style.size != char.style.size:
            return gap > 0.15
        return char.after_space

    spaces = [False, *(is_space(*pair) for pair in pairwise(run))]
    text, was_raised = "", False
    for mark, pairs in groupby(zip(run, spaces, strict=True), key=lambda pair: markup(pair[0])):
        part = "".join(" " * space + char.text for char, space in pairs)
        if mark == "raised":
            part = _superscript(part.strip())
        elif mark == "struck":
            part = re.sub(r"\S.*", r"~~\g<0>~~", part)
        text += " " * (was_raised and part[0].isalnum()) + part
        was_raised = mark == "raised"
    text = unicodedata.normalize("NFC", clean(text.translate(_RADICALS)))
    latin = [char for char in run if char.text.isascii()]
    fixed_width = bool(latin) and all(char.style.fixed_width for char in latin)
    top, bottom = main.baseline - 0.8 * size, main.baseline + 0.2 * size
    return Box(left, top, right, bottom, text, size, order, "code" if fixed_width else "prose", main.style.pale, main.style.font)


def _superscript(text: str) -> str:
    """10³ is not 103."""
    if re.fullmatch(r"st|nd|rd|th|TM|\W+", text):
        return text
    return f"^{text}" if re.fullmatch(r"[-+−–]?[\w.]+|\[.*\]|\(.*\)", text) else f"^({text})"


def _rules(page: pypdfium2.PdfPage, frame: _Frame) -> tuple[list[Rule], list[Rule]]:
    """The page's horizontal and vertical lines, be they stroked or drawn as thin filled rectangles."""
    horizontals, verticals = [], []
    fill, stroke = ctypes.c_int(), ctypes.c_int()
    for path in page.get_objects([pdfium.FPDF_PAGEOBJ_PATH]):
        pdfium.FPDFPath_GetDrawMode(path.raw, fill, stroke)
        for outline in _outlines(path, frame):
            for points in pairwise(outline) if stroke.value else [outline]:
                xs, ys = zip(*points, strict=True)
                across, down = max(xs) - min(xs), max(ys) - min(ys)
                if down <= _THICKEST_RULE < across:
                    horizontals.append(Rule((min(ys) + max(ys)) / 2, min(xs), max(xs)))
                elif across <= _THICKEST_RULE < down:
                    verticals.append(Rule((min(xs) + max(xs)) / 2, min(ys), max(ys)))
    return _joined(horizontals), _joined(verticals)


def _outlines(path: pypdfium2.PdfObject, frame: _Frame) -> list[list[tuple[float, float]]]:
    matrix, form = path.get_matrix(), path.container
    while form is not None:
        matrix, form = matrix.multiply(form.get_matrix()), form.container
    outlines: list[list[tuple[float, float]]] = []
    x, y = ctypes.c_float(), ctypes.c_float()
    for index in range(pdfium.FPDFPath_CountSegments(path.raw)):
        segment = pdfium.FPDFPath_GetPathSegment(path.raw, index)
        pdfium.FPDFPathSegment_GetPoint(segment, x, y)
        if not outlines or pdfium.FPDFPathSegment_GetType(segment) != pdfium.FPDF_SEGMENT_LINETO:
            outlines.append([])
        outlines[-1].append(frame.place(*matrix.on_point(x.value, y.value)))
    return outlines


def _joined(pieces: list[Rule]) -> list[Rule]:
    """A table's rule is often drawn cell by cell, or double."""
    lines: list[list[Rule]] = []
    for piece in sorted(pieces):
        if not lines or piece.at - lines[-1][0].at > _THICKEST_RULE:
            lines.append([])
        lines[-1].append(piece)
    rules: list[Rule] = []
    for line in lines:
        for _, start, end in sorted(line, key=lambda piece: piece.start):
            if rules and rules[-1].at == line[0].at and start - rules[-1].end <= _THICKEST_RULE:
                rules[-1] = rules[-1]._replace(end=max(end, rules[-1].end))
            else:
                rules.append(Rule(line[0].at, start, end))
    return rules
