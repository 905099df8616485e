"""OCR reads 2¹⁰ as 210. The height of each character's ink tells them apart."""

import re
import unicodedata
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from xihe.data.characters import WIDE

_FULL_HEIGHT = re.compile(r"[\dA-PR-Zbdhkl]", re.ASCII)  # from the baseline to the height of a capital
_EXPONENT = re.compile(r"[-+−]?[\dA-Za-z]+(?:[-+−.][\dA-Za-z]+)*", re.ASCII)


def with_exponents(text: str, image: Image.Image, corners: np.ndarray, centres: Sequence[np.ndarray]) -> str:
    """`corners` are the line's in `image`, clockwise from the top left. Each character but a space has a centre."""
    places = [at for at, char in enumerate(text) if not char.isspace()]
    if len(places) != len(centres) or not len(blots := _blots(image, corners)):
        return text
    direction = (corners[1] - corners[0]) / np.linalg.norm(corners[1] - corners[0])
    along = (np.array(centres) - corners[0]) @ direction
    nearest = np.array(places)[abs(blots[:, :2].mean(axis=1)[:, None] - along).argmin(axis=1)]  # a place for each blot
    # The centres are half a letter out, so a word counts only if it has one blot for each character.
    ink: dict[int, np.ndarray] = {}  # the top and bottom, by place
    for word in re.finditer(f"[^\\s{WIDE}]+", text):
        if len(own := blots[(word.start() <= nearest) & (nearest < word.end())]) == len(word[0]):
            ink.update(enumerate(own[:, 2:], word.start()))
    if not (full := [ink[at] for at in ink if _FULL_HEIGHT.match(text[at])]):
        return text
    tallest = np.percentile([lower - upper for upper, lower in full], 90, method="higher")
    top, baseline = np.median([(upper, lower) for upper, lower in full if lower - upper >= 0.85 * tallest], axis=0)
    height = baseline - top
    kinds = [" "] * len(text)  # b is on the baseline. Above it, R is tall, s a small letter, and r a sign or a quote.
    for at, (upper, lower) in ink.items():
        is_tall = lower - upper > 0.45 * height and upper < top + 0.1 * height
        kinds[at] = "b" if lower > baseline - 0.28 * height else "R" if is_tall else "s" if text[at].isalnum() else "r"
    for found in reversed(list(re.finditer("(?<=b)[rs]*R(?:r*[Rs])*", "".join(kinds)))):
        start, end = found.span()
        raised = unicodedata.normalize("NFKC", re.sub("(?<=[0-9])[º°]", "0", text[start:end]))
        is_plain = re.search("[!-~]", text[start:end]) and raised not in ("st", "nd", "rd", "th", "TM")
        if is_plain and _EXPONENT.fullmatch(raised) and (text[start - 1].isalnum() or text[start - 1] in ")]"):
            is_term = re.fullmatch(r"[-+−]?(?:[\d.]+|[A-Za-z])", raised) and not re.match(r"(?a)\w", text[end:])
            text = f"{text[:start]}^{raised if is_term else f'({raised})'}{text[end:]}"
    return text


def _blots(image: Image.Image, corners: np.ndarray) -> np.ndarray:
    """The left, right, top and bottom of each stretch of ink along the line."""
    corners = np.concatenate([corners[:2] + (corners[:2] - corners[:1:-1]) / 8, corners[2:]])  # room for an exponent
    size = [max(round(float(np.linalg.norm(corners[at] - corners[0]))), 1) for at in (1, 3)]
    quad = corners[[0, 3, 2, 1]].flatten().tolist()
    line = image.transform((size[0], size[1]), Image.Transform.QUAD, quad, Image.Resampling.BILINEAR).convert("L")
    _, ink = cv2.threshold(np.asarray(line), 0, 1, cv2.THRESH_BINARY_INV | cv2.THRESH_OTSU)
    _, labels = cv2.connectedComponents(ink if ink.mean() < 0.5 else 1 - ink)
    own = ~np.isin(labels, [0, *labels[0], *labels[-1]])  # what touches the edge belongs to the line above or below
    edges = np.flatnonzero(np.diff(own.any(axis=0), prepend=False, append=False)).reshape(-1, 2)
    return np.array([(a, b, *np.flatnonzero(own[:, a:b].any(axis=1))[[0, -1]]) for a, b in edges])
