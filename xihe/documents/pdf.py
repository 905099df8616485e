"""PDF: each page's text layer where it is sound, and OCR where it is missing or garbled."""

import logging
import re
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import pypdf
import pypdfium2
from pypdf.errors import DependencyError, LimitReachedError

from xihe.data.characters import is_garbled
from xihe.documents.limits import MAX_PIXELS, Unreadable, require_within
from xihe.documents.ocr import WORKING_PIXELS, recognize
from xihe.documents.pages import join_pages

# In thousandths of the font's size. pypdf's own estimate is too wide for fonts with no space, and words run together.
_SPACE_WIDTH = 250
_STAMP_LENGTH = 200  # a scan may carry this much real text: a page number, a watermark, the scanner's name


def read_pdf(path: Path, engine: str, note: Callable[[str], None]) -> str:
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # its remarks name no file
    try:
        reader = pypdf.PdfReader(path)
        if reader.is_encrypted and not reader.decrypt(""):  # many are locked against editing only
            raise Unreadable("it is encrypted. Save a copy without the password")
        layers = [_text_layer(page) for page in reader.pages]
    except DependencyError:
        raise ModuleNotFoundError(name="cryptography") from None
    except LimitReachedError as error:
        raise Unreadable(f"too large when unpacked ({error})") from None
    pages = []
    with closing(pypdfium2.PdfDocument(path)) as drawn:
        for index, layer in enumerate(layers):
            try:
                pages.append(_page_text(layer, drawn, index, engine))
                if layer is None:
                    note(f"page {index + 1} has garbled text, and was read by OCR")
            except (Unreadable, pypdfium2.PdfiumError) as error:
                pages.append("")
                note(f"page {index + 1} is left out: {error}")
    return join_pages(pages)


def _text_layer(page: pypdf.PageObject) -> str | None:
    """None if it cannot be trusted."""
    unmapped = 0

    def count_unmapped(text: str, _matrix: Any, _text_matrix: Any, font: Any, _size: float) -> None:
        nonlocal unmapped  # such a font gives the numbers of its glyphs, which can pass for any characters
        if font and str(font.get("/Encoding")).startswith("/Identity") and "/ToUnicode" not in font:
            unmapped += len(text.strip())

    try:
        text = page.extract_text(space_width=_SPACE_WIDTH, visitor_text=count_unmapped)
    except (DependencyError, LimitReachedError):
        raise
    except Exception:  # a damaged font or stream raises anything, and the page may still be drawn
        return None
    return None if is_garbled(text, unmapped) or re.search("[\ud800-\udfff]", text) else text


def _page_text(layer: str | None, document: pypdfium2.PdfDocument, index: int, engine: str) -> str:
    if layer and len(layer.strip()) > _STAMP_LENGTH:
        return layer
    with closing(document[index]) as page:
        objects = list(page.get_objects())
        pictures = [item for item in objects if isinstance(item, pypdfium2.PdfImage)]
        area = page.get_width() * page.get_height()
        covered = sum(
            (right - left) * (top - bottom) for left, bottom, right, top in (p.get_bounds() for p in pictures)
        )
        if layer is not None and (not objects or (layer.strip() and covered < area / 3)):
            return layer
        for across, down in (picture.get_px_size() for picture in pictures):
            require_within(across * down, MAX_PIXELS, "pixels")
        scale = min((WORKING_PIXELS / area) ** 0.5, 4)
        text = recognize(page.render(scale=scale).to_pil().convert("RGB"), engine)
    if layer and len(text) < 1.2 * len(
        layer.strip()
    ):  # the picture added nothing, and the layer has no misread letters
        return layer
    if not text:
        raise Unreadable("its text is garbled, and OCR found none" if layer is None else "OCR found no text")
    return text
