"""PDF: each page's text layer where it is sound, and OCR where it is missing or garbled."""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import pypdf
import pypdfium2
from pypdf.errors import LimitReachedError

from xihe.documents.boxes import Page
from xihe.documents.font_check import has_wrong_font
from xihe.documents.glyphs import flatten_form
from xihe.documents.inline import EQUATION, PICTURE, PICTURES
from xihe.documents.limits import MAX_PIXELS, Unreadable, require_within
from xihe.documents.ocr import WORKING_PIXELS, note_ocr, recognize
from xihe.documents.pages import join_pages
from xihe.documents.text_layer import read_layer

_STAMP_LENGTH = 200  # a scan may carry this much real text: a page number, a watermark, the scanner's name


def read_pdf(path: Path, engine: str, note: Callable[[str], None]) -> str:
    try:
        document = pypdfium2.PdfDocument(path.read_bytes())
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise Unreadable("it is encrypted. Save a copy without the password") from None
        raise
    pages, garbled = [], []
    wrong_fonts: dict[str, bool] = {}
    with closing(document):
        _require_small_streams(path)
        for index in range(len(document)):
            try:
                check_boxes = flatten_form(document, index) if document.get_formtype() else []
                with closing(document[index]) as page:
                    if (layer := read_layer(page, check_boxes)) and has_wrong_font(layer, page, wrong_fonts):
                        layer = None
                    pages.append(_layer_or_ocr(layer, page, engine))
                if layer is None:
                    garbled.append(index + 1)
            except (Unreadable, pypdfium2.PdfiumError) as error:
                pages.append(Page())
                note(f"page {index + 1} is left out: {error}")
    if count := sum(page.equations for page in pages):
        note(f"left out {count:,} formula(s) that a line of text cannot hold, each marked {EQUATION}")
    if count := sum(page.beyond_edge for page in pages):
        note(f"left out {count:,} character(s) beyond the page's edge")
    note_ocr(pages, note, garbled)
    text = join_pages(pages, note)
    if count := text.count(PICTURE):
        note(f"left out {count:,} {PICTURES}")
    return text


def _require_small_streams(path: Path) -> None:
    """pdfium would unpack gigabytes from a small file, and pypdf has a limit."""
    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # its remarks name no file
    try:
        for page in pypdf.PdfReader(path).pages:
            streams = [item.get_object() for item in page.get("/Resources", {}).get("/XObject", {}).values()]
            for stream in [page.get_contents(), *(item for item in streams if item.get("/Subtype") == "/Form")]:
                if stream is not None:
                    stream.get_data()
    except LimitReachedError as error:
        raise Unreadable(f"too large when unpacked ({error})") from None
    except Exception:  # a damaged file raises anything, and pdfium may still read it
        return


def _length(page: Page) -> int:
    return sum(len(box.text) for box in page.boxes)


def _layer_or_ocr(layer: Page | None, page: pypdfium2.PdfPage, engine: str) -> Page:
    if layer and _length(layer) > _STAMP_LENGTH:
        return layer
    objects = list(page.get_objects())
    pictures = [item for item in objects if isinstance(item, pypdfium2.PdfImage)]
    area = page.get_width() * page.get_height()
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in (p.get_bounds() for p in pictures))
    if layer and (not objects or ((layer.boxes or layer.turned) and covered < area / 3)):
        return layer
    for across, down in (picture.get_px_size() for picture in pictures):
        require_within(across * down, MAX_PIXELS, "pixels")
    scale = min((WORKING_PIXELS / area) ** 0.5, 4)
    seen = recognize(page.render(scale=scale).to_pil().convert("RGB"), engine, scale)
    if layer and _length(seen) < 1.2 * _length(layer):  # the picture added nothing, and the layer misreads no letter
        return layer
    if not seen.boxes:
        raise Unreadable("its text is garbled, and OCR found none" if layer is None else "OCR found no text")
    return seen
