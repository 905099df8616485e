"""Recognise a chunk that was seen before, exactly or nearly."""

import re
import unicodedata
import zlib
from typing import Literal

from datasketch import MinHash, MinHashLSH

_SHINGLE = 5  # characters, because Chinese has no spaces to find words by
_MIN_JACCARD = 0.9  # the share of their shingles that near duplicates have in common
_BANDS, _ROWS = 8, 6  # of the LSH index, which finds 99.8% of the pairs at that similarity
_MAX_CANDIDATES = 32
_NUMBER = re.compile(r"\d+|[〇零一二两三四五六七八九十百千万亿]{2,}")


def _shingles(text: str) -> set[bytes]:
    """Character 5-grams, each with a hash of the text's numbers, so that texts with other numbers differ."""
    text = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    mark = zlib.crc32(" ".join(_NUMBER.findall(text)).encode()).to_bytes(4)
    return {mark + text[at : at + _SHINGLE].encode() for at in range(max(len(text) - _SHINGLE + 1, 1))}


class Duplicates:
    def __init__(self, near: bool) -> None:
        self._seen: set[str] = set()
        self._blank = MinHash(num_perm=_BANDS * _ROWS, hashfunc=zlib.crc32)
        self._index = MinHashLSH(num_perm=_BANDS * _ROWS, params=(_BANDS, _ROWS)) if near else None

    def check(self, text: str) -> Literal["exact", "near"] | None:
        """Say how `text` repeats an earlier one, or else remember it."""
        if text in self._seen:
            return "exact"
        if self._index is not None:
            shingles = _shingles(text)
            sketch = self._blank.copy()
            sketch.update_batch(shingles)
            candidates = self._index.query(sketch)
            # MinHash only estimates, and nothing is deleted on an estimate.
            if any(
                len(shingles & other) >= _MIN_JACCARD * len(shingles | other) for other in map(_shingles, candidates)
            ):
                return "near"
            if len(candidates) < _MAX_CANDIDATES:  # many chunks on one template would take quadratic time
                self._index.insert(text, sketch)
        self._seen.add(text)
        return None
