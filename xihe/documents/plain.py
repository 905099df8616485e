"""Text and Markdown files, with their lines as typed."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from xihe.base.errors import UserError
from xihe.data.textfile import open_text
from xihe.documents.limits import Unreadable

_PIECE = 1 << 16  # characters
_PICTURE = re.compile(r"data:image/[\w.+-]+;base64,[A-Za-z0-9+/=]*")
_OPEN_PICTURE = "data:image/png;base64,"


def decoded(raw: IO[bytes], encoding: str | None = None) -> Iterator[str]:
    """A file's text in pieces, which end with a line unless that is very long."""
    try:
        with io.TextIOWrapper(raw, encoding) if encoding else open_text(raw, Path(raw.name)) as text:
            text.reconfigure(newline="\n")  # type: ignore[attr-defined]  # or \r\r\n would count as two line ends
            while piece := text.read(_PIECE):
                yield re.sub(r"\r\r?\n|\r", "\n", piece + text.readline(_PIECE))
    except (UserError, UnicodeError):
        raise Unreadable("it is garbled, or not text in a known encoding. Save it as UTF-8") from None


def read_plain(path: Path) -> Iterator[str]:
    """Markdown keeps its markup, which a chat model should learn, but not pictures pasted in as base64."""
    with path.open("rb") as raw:
        in_picture = False  # one that the last piece's end cut through
        for piece in decoded(raw):
            parts = _PICTURE.split(_OPEN_PICTURE * in_picture + piece)
            in_picture = not parts[-1]
            yield "".join(parts)
