"""Image files."""

import warnings
from collections.abc import Callable
from pathlib import Path

from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from xihe.documents.limits import MAX_PIXELS, Unreadable, require_within
from xihe.documents.ocr import recognize
from xihe.documents.pages import join_pages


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
