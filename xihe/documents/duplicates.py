"""Recognise a chunk that was seen before, exactly or nearly."""

import hashlib
import re
import sqlite3
import unicodedata
import zlib
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from xihe.base.errors import UserError

_SHINGLE = 5  # characters, because Chinese has no spaces to find words by
_MIN_JACCARD = 0.9  # the share of their shingles that near duplicates have in common
_BANDS, _ROWS = 8, 6  # of the LSH index, which finds 99.8% of the pairs at that similarity
_PER_BUCKET = 8  # or many chunks on one template would take quadratic time
_NUMBER = re.compile(r"\d+|[〇零一二两三四五六七八九十百千万亿]{2,}")
_TABLES = """
    CREATE TABLE seen (digest PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE kept (text, source);
    CREATE TABLE buckets (bucket, chunk, PRIMARY KEY (bucket, chunk)) WITHOUT ROWID;
"""


def _shingles(text: str) -> set[bytes]:
    """Character 5-grams, each with a hash of the text's numbers, so that texts with other numbers differ."""
    text = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    mark = zlib.crc32(" ".join(_NUMBER.findall(text)).encode()).to_bytes(4)
    return {mark + text[at : at + _SHINGLE].encode() for at in range(max(len(text) - _SHINGLE + 1, 1))}


class Original(NamedTuple):
    text: str
    source: str


class Duplicates:
    """What was seen is in a temporary database, so that memory does not grow with the corpus."""

    def __init__(self, near: bool) -> None:
        self._blank = None
        if near:
            from datasketch import MinHash  # here, because it takes longer to load than most corpora to read

            self._blank = MinHash(num_perm=_BANDS * _ROWS, hashfunc=zlib.crc32)
        self._database = sqlite3.connect("")  # no name: SQLite deletes the file, however the process ends
        self._database.executescript(_TABLES)

    def close(self) -> None:
        self._database.close()

    def is_exact(self, text: str) -> bool:
        """Whether `text` was seen before. From here on it has been."""
        digest = hashlib.sha256(text.encode()).digest()[:16]
        return not self._run("INSERT OR IGNORE INTO seen VALUES (?)", digest).rowcount

    def near_original(self, text: str, source: str) -> Original | None:
        """The kept chunk that `text` nearly repeats. If there is none, `text` is kept."""
        if self._blank is None:
            return None
        shingles, sketch = _shingles(text), self._blank.copy()
        sketch.update_batch(shingles)
        buckets = [bytes([at]) + band.tobytes() for at, band in enumerate(sketch.digest().reshape(_BANDS, _ROWS))]
        members = [self._run("SELECT chunk FROM buckets WHERE bucket = ?", bucket).fetchall() for bucket in buckets]
        for (chunk,) in sorted(set().union(*members)):
            original = Original(*self._run("SELECT text, source FROM kept WHERE rowid = ?", chunk).fetchone())
            other = _shingles(original.text)  # MinHash only estimates, and nothing is deleted on an estimate
            if len(shingles & other) >= _MIN_JACCARD * len(shingles | other):
                return original
        chunk = self._run("INSERT INTO kept VALUES (?, ?)", text, source).lastrowid
        for bucket, others in zip(buckets, members, strict=True):
            if len(others) < _PER_BUCKET:
                self._run("INSERT INTO buckets VALUES (?, ?)", bucket, chunk)
        return None

    def _run(self, statement: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise UserError(f"cannot write a temporary file ({error}). Free some space, or set TMPDIR") from None


def differences(kept: str, dropped: str) -> str:
    """Each change with a word on either side: 'may be' -> 'may not be'."""
    old, new = (re.findall(r"[A-Za-z0-9]+\s*|\S\s*", text) for text in (kept, dropped))
    groups = SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(1)
    changes = [(old[group[0][1] : group[-1][2]], new[group[0][3] : group[-1][4]]) for group in groups]
    return "; ".join(" -> ".join(repr("".join(words).strip()) for words in change) for change in changes)
