"""What pdfium says is drawn on a page: each character with its place and style, the ruled lines and the pictures."""

import ctypes
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby, pairwise, product
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw as pdfium

from xihe.documents.boxes import RIGHT_TO_LEFT, Rule
from xihe.documents.inline import in_font, is_symbol_code

_FIXED_WIDTH_FONT = re.compile(r"(?i)mono(?!type)|courier|consol|menlo|monaco|typewriter|(?<!uni)code|(?:cm|sf|tx)tt")
# TeX's large operators and brackets, which are named as letters or not at all.
_EXTENSION_FONT = re.compile(r"(?i)(?:cm|eu|mt|[tp]x)ex(?![b-r])|mathext|esint|katex_size|mt-?extra")
_THICKEST_RULE = 3  # in points
_MOST_RULES = 4000  # on a page. More are a drawing, not tables.
_PALE = 0.42  # of the ink that black takes


class Style(NamedTuple):
    size: float
    angle: int  # in degrees, anticlockwise
    font: str
    fixed_width: bool
    pale: bool
    is_extension: bool


class Glyph(NamedTuple):
    text: str
    x: float  # of its origin, in the PDF's coordinates
    y: float
    bounds: tuple[float, float, float, float]
    separator: str  # the white space that pdfium has before it
    style: Style
    is_mapped: bool  # if not, `text` is only the glyph's number in its font
    ink: tuple[float, float]  # how far it reaches above and below its origin


class Char(NamedTuple):
    """A glyph, measured along its own direction of writing."""

    text: str
    left: float
    right: float
    baseline: float
    separator: str
    style: Style
    top: float
    bottom: float


class Drawing(NamedTuple):
    """The bounds of a picture or a shape."""

    left: float
    top: float
    right: float
    bottom: float


class Frame:
    """From a PDF's coordinates to ones in which text at `angle` runs to the right, from the page's top left corner."""

    def __init__(self, bounds: tuple[float, ...], angle: int) -> None:
        self.bounds, self.angle = bounds, angle
        self.cos, self.sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
        self.left = self.top = 0.0
        xs, ys = zip(*(self.place(x, y) for x, y in product(bounds[::2], bounds[1::2])), strict=True)
        self.left, self.top, self.width, self.height = min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)

    def place(self, x: float, y: float) -> tuple[float, float]:
        return x * self.cos + y * self.sin - self.left, x * self.sin - y * self.cos - self.top


def read_glyphs(page: pypdfium2.PdfPage) -> list[Glyph]:
    """In the order of drawing."""
    opacities = {}
    for text in page.get_objects([pdfium.FPDF_PAGEOBJ_TEXT]):
        _widen_if_blank(text)
        opacities[_address(text.raw)] = math.prod(_ink(form)[1] for form in _forms_around(text))
    with closing(page.get_textpage()) as layer:
        glyphs = _without_overprint(_glyphs(layer, opacities))
        return list(_untangled(glyphs, {owner: at for at, owner in enumerate(opacities)}))


def flatten_form(document: pypdfium2.PdfDocument, index: int) -> list[Glyph]:
    """Make what was typed into a page's fields part of its text. Returns its check boxes, whose ticks are drawings."""
    check_boxes, place, state = [], pdfium.FS_RECTF(), (pdfium.FPDF_WCHAR * 5)()
    with closing(document[index]) as page:
        for at in range(pdfium.FPDFPage_GetAnnotCount(page.raw)):
            field = pdfium.FPDFPage_GetAnnot(page.raw, at)
            length = pdfium.FPDFAnnot_GetStringValue(field, b"AS", state, ctypes.sizeof(state))  # 2 if it has no state
            if length > 2 and pdfium.FPDFAnnot_GetRect(field, place):
                text = "☐" if length == 8 and bytes(state)[:6].decode("utf-16-le") == "Off" else "☒"
                bounds, style = (
                    (place.left, place.bottom, place.right, place.top),
                    Style(10, 0, "", False, False, False),
                )
                check_boxes.append(
                    Glyph(text, place.left, (place.bottom + place.top) / 2 - 3, bounds, " ", style, True, (7, 0))
                )
            pdfium.FPDFPage_CloseAnnot(field)
        pdfium.FPDFPage_Flatten(page.raw, pdfium.FLAT_NORMALDISPLAY)
    return check_boxes


def _address(handle: Any) -> int:
    return ctypes.cast(handle, ctypes.c_void_p).value or 0


def _forms_around(item: pypdfium2.PdfObject) -> Iterator[pypdfium2.PdfObject]:
    while (item := item.container) is not None:
        yield item


def _ink(item: Any) -> tuple[float, float]:
    """How dark and how opaque it is, from 0 to 1."""
    red, green, blue, alpha = (ctypes.c_uint(value) for value in (0, 0, 0, 255))
    pdfium.FPDFPageObj_GetFillColor(item, red, green, blue, alpha)
    return 1 - (red.value + green.value + blue.value) / 765, alpha.value / 255


def _widen_if_blank(text: pypdfium2.PdfObject) -> None:
    """pdfium skips text of no width, as a lone character is if this machine lacks its font. An outline gives it one."""
    left, _, right, _ = text.get_bounds()
    if right - left < 0.01:
        pdfium.FPDFTextObj_SetTextRenderMode(text.raw, pdfium.FPDF_TEXTRENDERMODE_STROKE)
        pdfium.FPDFPageObj_SetStrokeWidth(text.raw, 1)
        text.transform(pypdfium2.PdfMatrix())  # which measures it again


def _glyphs(layer: pypdfium2.PdfTextPage, opacities: dict[int, float]) -> Iterator[tuple[int, Glyph]]:
    """Each with the address of its text object, which is one string in one style."""
    styles: dict[int, Style] = {}
    origin, separator = (ctypes.c_double(), ctypes.c_double()), ""
    for index, text in _characters(layer):
        is_mapped = pdfium.FPDFText_HasUnicodeMapError(layer.raw, index) != 1
        if text.isspace() and (is_mapped or not _style(layer, index, 1).is_extension):
            separator += text
            continue
        owner = _address(pdfium.FPDFText_GetTextObject(layer.raw, index))
        if owner not in styles:
            styles[owner] = _style(layer, index, opacities.get(owner, 1))
        pdfium.FPDFText_GetCharOrigin(layer.raw, index, *origin)
        x, y, style = origin[0].value, origin[1].value, styles[owner]
        if text.isdecimal() and style.angle == 0 and layer.get_charbox(index)[1] > y + style.size / 4:
            # A font's own superscript stands on the baseline, and is raised within its glyph.
            y, style = y + style.size / 3, style._replace(size=0.7 * style.size)
        if is_symbol_code(text):
            text = in_font(text, re.sub(r"^\w+\+|MT$|-Regular$", "", style.font))
        ink = 0.7 * style.size, 0.0
        if style.angle == 0 and (style.is_extension or not text.isalnum()):
            _, bottom, _, top = layer.get_charbox(index)
            ink = top - y, y - bottom
        yield owner, Glyph(text, x, y, layer.get_charbox(index, loose=True), separator, style, is_mapped, ink)
        separator = ""


def _without_overprint(glyphs: Iterator[tuple[int, Glyph]]) -> Iterator[tuple[int, Glyph]]:
    """Text is printed over itself to look bold. The two letters of a ligature share a place too, and an object."""
    seen: dict[tuple, list] = defaultdict(list)  # by character, and square of 8 points
    for owner, glyph in glyphs:
        x, y, near = *glyph.bounds[:2], min(glyph.style.size / 10, 4)
        earlier = seen[glyph.text, glyph.style.pale, x // 8, y // 8]
        if not any(other != owner and math.dist(place, (x, y)) < near for other, place in earlier):
            for across, up in {((x + dx) // 8, (y + dy) // 8) for dx in (-near, near) for dy in (-near, near)}:
                seen[glyph.text, glyph.style.pale, across, up].append((owner, (x, y)))
            yield owner, glyph


def _untangled(glyphs: Iterator[tuple[int, Glyph]], order: dict[int, int]) -> Iterator[Glyph]:
    """pdfium sorts a line's strings, which shuffles texts that are printed over each other, and Hebrew and Arabic."""
    for _, group in groupby(glyphs, key=lambda item: round(item[1].y)):
        line = given = [(order.get(owner, 0), glyph) for owner, glyph in group]
        # Arabic's lam stands to the right in its ligatures, whose letters share a place.
        across = sorted(line, key=lambda item: (round(item[1].bounds[0], 1), item[1].text == "ل"))
        if any(RIGHT_TO_LEFT.match(glyph.text) for _, glyph in line):
            line = across
        elif any(
            first != second and (a.text.isalnum() or b.text.isalnum()) and b.x < a.bounds[2] - b.style.size / 4
            for (first, a), (second, b) in pairwise(across)
        ):
            line = sorted(line, key=lambda item: item[0])
        elif any(a.style.angle == 0 and a.x - b.x > 1.5 * a.style.size for (_, a), (_, b) in pairwise(line)):
            line = across  # a character from another font was drawn into a gap
        # The spaces were shuffled too. After a line break, they are told by the gaps.
        separator = "" if line == given else "\r\n"
        yield from (glyph._replace(separator=separator) if separator else glyph for _, glyph in line)


def _characters(layer: pypdfium2.PdfTextPage) -> Iterator[tuple[int, str]]:
    """pdfium counts in UTF-16, and writes a hyphen at a line's end as U+0002."""
    units = "".join(chr(min(pdfium.FPDFText_GetUnicode(layer.raw, at), 0x10FFFF)) for at in range(layer.count_chars()))
    for found in re.finditer("(?s)[\ud800-\udbff][\udc00-\udfff]|.", units):
        text = found[0] if len(found[0]) == 1 else found[0].encode("utf-16", "surrogatepass").decode("utf-16")
        is_hyphen = text in "\x02\xad" and pdfium.FPDFText_IsHyphen(layer.raw, found.start())
        yield found.start(), "-" if is_hyphen else text


def _style(layer: pypdfium2.PdfTextPage, index: int, opacity: float) -> Style:
    matrix, name, flags = pdfium.FS_MATRIX(), ctypes.create_string_buffer(128), ctypes.c_int()
    pdfium.FPDFText_GetMatrix(layer.raw, index, matrix)
    pdfium.FPDFText_GetFontInfo(layer.raw, index, name, len(name), flags)
    size = pdfium.FPDFText_GetFontSize(layer.raw, index)
    angle = round(math.degrees(math.atan2(matrix.b * size, matrix.a * size))) % 360
    if abs(angle - (square := round(angle / 90) * 90)) <= 5:  # the text layer of a scan follows its skew
        angle = square % 360
    size = abs(size) * math.hypot(matrix.c, matrix.d)
    if size < 2:  # a Type 3 font has units of its own
        _, bottom, _, top = layer.get_charbox(index, loose=True)
        size = max(1.4 * (top - bottom), 2)
    ink = math.prod(_ink(pdfium.FPDFText_GetTextObject(layer.raw, index))) * opacity
    font = name.value.decode(errors="replace")
    fixed_width = bool(flags.value & 1 or _FIXED_WIDTH_FONT.search(font))
    return Style(size, angle, font, fixed_width, ink < _PALE, bool(_EXTENSION_FONT.search(font)))


def read_rules(page: pypdfium2.PdfPage, frame: Frame) -> tuple[list[Rule], list[Rule]]:
    """The page's horizontal and vertical lines, be they stroked or drawn as thin filled rectangles."""
    horizontals, verticals = [], []
    fill, stroke = ctypes.c_int(), ctypes.c_int()
    for path in page.get_objects([pdfium.FPDF_PAGEOBJ_PATH]):
        pdfium.FPDFPath_GetDrawMode(path.raw, fill, stroke)
        for outline in _outlines(path, frame):
            for points in pairwise(outline) if stroke.value else [outline]:
                xs, ys = zip(*points, strict=True)
                across, down = max(xs) - min(xs), max(ys) - min(ys)
                if down <= _THICKEST_RULE < across or (down < 1 and across > 2):  # TeX rules an underscore
                    horizontals.append(Rule((min(ys) + max(ys)) / 2, min(xs), max(xs)))
                elif across <= _THICKEST_RULE < down:
                    verticals.append(Rule((min(xs) + max(xs)) / 2, min(ys), max(ys)))
    horizontals, verticals = _joined(horizontals), _joined(verticals)
    return (horizontals, verticals) if len(horizontals) + len(verticals) < _MOST_RULES else ([], [])


def read_drawings(page: pypdfium2.PdfPage, frame: Frame) -> list[Drawing]:
    """Pictures, and shapes with a curve or a slant. The others are rules, frames and shading."""
    drawings = []
    for item in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE, pdfium.FPDF_PAGEOBJ_PATH]):
        if item.type == pdfium.FPDF_PAGEOBJ_IMAGE:
            points = [frame.place(*_matrix(item).on_point(x, y)) for x, y in product((0, 1), repeat=2)]
        else:
            outlines = _outlines(item, frame)
            is_square = all(min(abs(a[0] - b[0]), abs(a[1] - b[1])) < 1 for o in outlines for a, b in pairwise(o))
            if is_square and all(len(outline) > 1 for outline in outlines):  # a curve's points stand alone
                continue
            points = [point for outline in outlines for point in outline]
        xs, ys = zip(*points, strict=True)
        drawings.append(Drawing(min(xs), min(ys), max(xs), max(ys)))
    return drawings


def _matrix(item: pypdfium2.PdfObject) -> pypdfium2.PdfMatrix:
    matrix = item.get_matrix()
    for form in _forms_around(item):
        matrix = matrix.multiply(form.get_matrix())
    return matrix


def _outlines(path: pypdfium2.PdfObject, frame: Frame) -> list[list[tuple[float, float]]]:
    matrix = _matrix(path)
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
