"""Text and Markdown files."""

import re
from pathlib import Path

from xihe.data.characters import clean
from xihe.data.textfile import encoding_of
from xihe.documents.limits import Unreadable
from xihe.documents.reflow import join_lines


def decode(path: Path) -> str:
    data = path.read_bytes()
    if (encoding := encoding_of(data)) is None:
        raise Unreadable("it is garbled, or not text in a known encoding. Save it as UTF-8")
    return data.decode(encoding)


def read_plain(path: Path) -> str:
    """Markdown keeps its markup, which a chat model should learn, but not pictures pasted in as base64."""
    return join_lines(clean(re.sub(r"data:image/[\w.+-]+;base64,[\w+/=]+", "", decode(path))))
