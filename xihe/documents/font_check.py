"""Catch a PDF font that names other characters than it draws: OCR reads a few of its lines, and they are compared."""

import re
import unicodedata
from collections import defaultdict
from difflib import SequenceMatcher

import pypdfium2

from xihe.data.characters import WIDE, width
from xihe.documents.boxes import Box, Page
from xihe.documents.inline import EQUATION, PICTURE
from xihe.documents.ocr import recognize_line

_SAMPLES = 3  # lines of a font, all of which must differ from their pictures
_SHORTEST, _LONGEST = 10, 25  # of a sample: at least this many Latin letters wide, and cut off after this many ems
_LINE_PIXELS = 48


def has_wrong_font(layer: Page, page: pypdfium2.PdfPage, is_wrong: dict[str, bool]) -> bool:
    """Is more than a twentieth of the page set in one? `is_wrong` remembers the document's fonts."""
    by_font = defaultdict(list)
    for box in layer.boxes:
        by_font[box.font].append(box)
    total = sum(len(box.text) for box in layer.boxes)
    for font, boxes in by_font.items():
        if sum(len(box.text) for box in boxes) > total / 20:
            samples = [box for box in boxes if width(box.text) >= _SHORTEST and box.size < layer.height / 4]
            samples = [box for box in samples if EQUATION not in box.text and PICTURE not in box.text]
            if samples and font not in is_wrong:
                is_wrong[font] = all(_differs(box.text, _seen(box, layer, page)) for box in samples[:_SAMPLES])
            if is_wrong.get(font):
                return True
    return False


def _seen(box: Box, layer: Page, page: pypdfium2.PdfPage) -> str:
    rotation = (layer.angle - page.get_rotation()) % 360
    page_width = page.get_height() if rotation % 180 else page.get_width()
    room, right = box.size / 6, min(box.right, box.left + _LONGEST * box.size)
    around = (box.left, layer.height - box.bottom, page_width - right, box.top)
    crop = [max(margin - room, 0) for margin in around]
    if page_width - crop[0] - crop[2] < box.size:
        return ""
    picture = page.render(_LINE_PIXELS / (box.size + 2 * room), rotation, crop)
    return recognize_line(picture.to_pil().convert("RGB"))


def _differs(named: str, seen: str) -> bool:
    named, seen = (re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text)).lower() for text in (named, seen))
    # OCR knows Chinese and Latin letters only, and takes other alphabets for Latin.
    if width(seen) < _SHORTEST * 0.8 or (re.search(f"[^\0-\u024f{WIDE}]", named) and width(seen) < 1.5 * len(seen)):
        return False
    shared = sum(block.size for block in SequenceMatcher(None, named, seen, autojunk=False).get_matching_blocks())
    return shared < len(seen) / 2
