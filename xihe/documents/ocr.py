"""Read the text in a picture: an image file, or a PDF's rendered page."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from xihe.base.errors import UserError
from xihe.documents.boxes import Box, Page
from xihe.documents.exponents import with_exponents
from xihe.documents.limits import MAX_PIXELS, Unreadable, require_within
from xihe.documents.pages import join_pages

WORKING_PIXELS = 3_000_000  # about 180 dpi on A4. More is slower and no more exact.
_CERTAIN, _UPRIGHT, _LEGIBLE = 0.9, 0.85, 0.6  # an engine's confidence, averaged over the characters
_SLANTED = math.radians(15)  # more than a scan is skewed, and less than a watermark
_EM = 0.75  # the size of type, as a share of the thickness of the line that an engine finds

Engine = Callable[[Image.Image], Iterable[tuple[Any, str, float]]]  # four corners, text and confidence for each line


@cache
def _rapidocr_reader() -> Any:
    import onnxruntime  # noqa: F401  # rapidocr does not require it, and would report its absence less plainly
    from rapidocr import RapidOCR

    return RapidOCR(
        params={
            "Global.log_level": "critical",
            "Global.use_cls": False,  # it turns some upright lines over; `recognize` turns whole pages instead
            "Global.max_side_len": 30_000,  # a long screenshot must not be shrunk until it fits a page's height
            "EngineConfig.onnxruntime.intra_op_num_threads": int(os.environ.get("OMP_NUM_THREADS") or -1),
        }
    )


def _rapidocr() -> Engine:
    def read(image: Image.Image) -> Iterable[tuple[Any, str, float]]:
        # Doubtful lines too: they show that a page is the wrong way up.
        found = _rapidocr_reader()(image, use_det=True, text_score=0, return_word_box=True, return_single_char_box=True)
        if getattr(found, "txts", None):
            for corners, text, score, chars in zip(
                found.boxes, found.txts, found.scores, found.word_results, strict=True
            ):
                yield corners, with_exponents(text, image, corners, [np.mean(box, axis=0) for *_, box in chars]), score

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


def recognize_line(image: Image.Image) -> str:
    """The text of a picture of one line. Empty if there is any doubt about it."""
    found = _rapidocr_reader()(image, use_det=False, return_word_box=False)
    return found.txts[0] if found.txts and found.scores[0] > _CERTAIN else ""


def recognize(image: Image.Image, engine: str, scale: float = 1) -> Page:
    """The text of an RGB image, whichever way up it was scanned. `scale` is its pixels to one unit of the page."""
    shrink = min((WORKING_PIXELS / (image.width * image.height)) ** 0.5, 1)
    image = image.resize((max(round(image.width * shrink), 1), max(round(image.height * shrink), 1)))
    scale *= shrink
    best: list[_Line] = []
    height = image.height
    for angle in (0, 90, 270, 180):
        turned = image.rotate(angle, expand=True)
        found = _engine(engine)(turned)
        lines = [_Line(np.asarray(corners) / scale, text.strip(), score) for corners, text, score in found]
        if not best or _confidence(lines) > _confidence(best):
            best, height = lines, turned.height
        if not lines or _confidence(best) >= _UPRIGHT:
            break
    if best and _confidence(best) < _LEGIBLE:
        raise Unreadable("OCR could not make out its text")
    return _page([line for line in best if line.text and line.confidence >= 0.5], height / scale)


class _Line(NamedTuple):
    corners: np.ndarray  # (4, 2), clockwise from the top left
    text: str
    confidence: float

    @property
    def length(self) -> float:
        return math.dist(self.corners[0], self.corners[1])

    @property
    def thickness(self) -> float:
        return math.dist(self.corners[0], self.corners[3])

    @property
    def angle(self) -> float:
        across, down = self.corners[1] - self.corners[0]
        return math.atan2(down, across)


def _confidence(lines: list[_Line]) -> float:
    """A line that runs down the page counts for nothing: it may be read well, but its neighbours come out of order."""
    level = [line for line in lines if len(line.text) < 3 or line.length > line.thickness]
    return sum(line.confidence * len(line.text) for line in level) / max(sum(len(line.text) for line in lines), 1)


def _page(lines: list[_Line], height: float) -> Page:
    """Straighten a skewed scan, and give lines of about the usual thickness one size."""
    if not lines:
        return Page()
    body = [line for line in lines if abs(line.angle) < _SLANTED and len(line.text) > 2] or lines
    skew = median(line.angle for line in body for _ in line.text)
    usual = median(line.thickness for line in body for _ in line.text)
    straighten = np.array([[math.cos(skew), -math.sin(skew)], [math.sin(skew), math.cos(skew)]])
    level: list[Box] = []
    turned: list[Box] = []
    for line in lines:
        x, y = line.corners.mean(axis=0) @ straighten
        size = _EM * (usual if 0.65 < line.thickness / usual < 1.5 else line.thickness)
        half = max(line.length - size / 3, line.length / 2) / 2  # an engine leaves room around the letters
        box = Box(x - half, y - size / 2, x + half, y + size / 2, line.text, size)
        is_turned = abs(line.angle - skew) > _SLANTED and len(line.text) > 2
        (turned if is_turned else level).append(box)
    return Page(level, height, turned=turned, is_ocr=True)


def note_ocr(pages: Sequence[Page], note: Callable[[str], None], garbled: Sequence[int] = ()) -> None:
    if count := sum(page.is_ocr for page in pages):
        cause = f" (garbled text on page {', '.join(map(str, garbled[:10]))}{' and others' * (len(garbled) > 10)})"
        note(f"{count:,} of {len(pages):,} page(s) read by OCR{cause * bool(garbled)}")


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
            pages = [_read_frame(image, engine)]
        else:
            pages = []
            for number, frame in enumerate(ImageSequence.Iterator(image), 1):
                try:
                    pages.append(_read_frame(frame, engine))
                except Unreadable as error:
                    pages.append(Page())
                    note(f"page {number} is left out: {error}")
    note_ocr(pages, note)
    return join_pages(pages, note)


def _read_frame(frame: Image.Image, engine: str) -> Page:
    require_within(frame.width * frame.height, MAX_PIXELS, "pixels")  # known from the header, before decoding
    upright = ImageOps.exif_transpose(frame).convert("RGBA")
    paper = Image.new("RGB", upright.size, "white")  # without it, transparent parts turn as black as the letters
    paper.paste(upright, mask=upright)
    return recognize(paper, engine)
