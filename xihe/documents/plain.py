"""Text and Markdown files."""

import re
from pathlib import Path

from charset_normalizer import from_bytes

from xihe.documents.characters import clean, is_garbled
from xihe.documents.limits import Unreadable
from xihe.documents.reflow import join_lines

# In order of preference. By its own ranking, the library misreads or rejects about one short GBK file in seven.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "gb18030", "big5", "cp1252"]


def decode(path: Path) -> str:
    matches = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=float("inf"))
    for match in sorted(matches, key=lambda match: _ENCODINGS.index(match.encoding)):
        if not is_garbled(str(match)):
            return str(match)
    raise Unreadable("it is garbled, or not text in a known encoding. Save it as UTF-8")


def read_plain(path: Path) -> str:
    """Markdown keeps its markup, which a chat model should learn, but not pictures pasted in as base64."""
    return join_lines(clean(re.sub(r"data:image/[\w.+-]+;base64,[\w+/=]+", "", decode(path))))
