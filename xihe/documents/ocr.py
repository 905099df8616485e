"""Read the text in a picture: an image file, or a PDF's rendered page."""

import os
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from xihe.base.errors import UserError
from xihe.documents.limits import MAX_PIXELS, Unreadable, require_within
from xihe.documents.pages import join_pages
from xihe.documents.reading_order import Box, lines_in_order

WORKING_PIXELS = 3_000_000  # about 180 dpi on A4. More is slower and no more exact.
_UPRIGHT, _LEGIBLE = 0.85, 0.6  # an engine's confidence, averaged over the characters

Engine = Callable[[Image.Image], Iterable[tuple[Any, str, float]]]  # four corners, text and confidence for each line


def _rapidocr() -> Engine:
    import onnxruntime  # noqa: F401  # rapidocr does not require it, and would report its absence less plainly
    from rapidocr import RapidOCR

    reader = RapidOCR(
        params={
            "Global.log_level": "critical",
            "Global.use_cls": False,  # it turns some upright lines over; `recognize` turns whole pages instead
            "Global.max_side_len": 30_000,  # a long screenshot must not be shrunk until it fits a page's height
            "EngineConfig.onnxruntime.intra_op_num_threads": int(os.environ.get("OMP_NUM_THREADS") or -1),
        }
    )

    def read(image: Image.Image) -> Iterable[tuple[Any, str, float]]:
        found: Any = reader(image, text_score=0)  # doubtful lines too: they show that a page is the wrong way up
        return zip(found.boxes, found.txts, found.scores, strict=True) if getattr(found, "txts", None) else []

    return read


def _easyocr() -> Engine:
    import easyocr

    try:
        reader = easyocr.Reader(["ch_sim", "en"], verbose=False)
    except OSError as error:
        raise UserError(f"easyocr could not download its weights ({error}). --ocr_engine rapidocr needs none") from None
    return lambda image: reader.readtext(np.asarray(image))


@cache
def _engine(name: str) -> Engine:
    return {"rapidocr": _rapidocr, "easyocr": _easyocr}[name]()


def recognize(image: Image.Image, engine: str) -> str:
    """The lines of an RGB image in reading order, whichever way up it was scanned. Empty if it has none."""
    shrink = min((WORKING_PIXELS / (image.width * image.height)) ** 0.5, 1)
    image = image.resize((max(round(image.width * shrink), 1), max(round(image.height * shrink), 1)))
    best: list[Box] = []
    for angle in (0, 90, 270, 180):
        boxes = [_box(*line) for line in _engine(engine)(image.rotate(angle, expand=True))]
        if not best or _confidence(boxes) > _confidence(best):
            best = boxes
        if not boxes or _confidence(best) >= _UPRIGHT:
            break
    if best and _confidence(best) < _LEGIBLE:
        raise Unreadable("OCR could not make out its text")
    return "\n".join(lines_in_order([box for box in best if box.text and box.confidence >= 0.5]))


def _box(corners: Any, text: str, confidence: float) -> Box:
    (left, top), (right, bottom) = np.min(corners, axis=0), np.max(corners, axis=0)
    return Box(left, top, right, bottom, text.strip(), confidence)


def _confidence(boxes: list[Box]) -> float:
    """A line that runs down the page counts for nothing: it may be read well, but its neighbours come out of order."""
    level = [box for box in boxes if len(box.text) < 3 or box.right - box.left > box.height]
    return sum(box.confidence * len(box.text) for box in level) / max(sum(len(box.text) for box in boxes), 1)


def read_image(path: Path, engine: str, note: Callable[[str], None]) -> str:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):  # ours is lower
            image = Image.open(path)
    except Image.DecompressionBombError:
        raise Unreadable(f"too large: the limit is {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise Unreadable("it is damaged, or not an image") from None
    with image:
        if image.format != "TIFF":  # other formats' further frames are previews or animation
            return join_pages([_read_frame(image, engine)])
        pages = []
        for number, frame in enumerate(ImageSequence.Iterator(image), 1):
            try:
                pages.append(_read_frame(frame, engine))
            except Unreadable as error:
                note(f"page {number} is left out: {error}")
        return join_pages(pages)


def _read_frame(frame: Image.Image, engine: str) -> str:
    require_within(frame.width * frame.height, MAX_PIXELS, "pixels")  # known from the header, before decoding
    upright = ImageOps.exif_transpose(frame).convert("RGBA")
    paper = Image.new("RGB", upright.size, "white")  # without it, transparent parts turn as black as the letters
    paper.paste(upright, mask=upright)
    return recognize(paper, engine)
