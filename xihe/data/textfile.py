"""Text in whatever encoding it was saved in, and a text file as a document."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from xihe.base.errors import UserError
from xihe.data.characters import is_garbled
from xihe.data.records import Row

CHARS_PER_DOCUMENT = 250_000  # a longer file is cut at line ends, so that it is never in memory whole
ENCODINGS = ["utf_16", "utf_32", "gb18030", "big5", "cp1252"]  # after UTF-8, in order of preference


def encoding_of(data: bytes) -> str | None:
    """None if the bytes are not text. By its own ranking, the library misreads about one short GBK file in seven."""
    if (text := data.decode(errors="replace")).encode() == data and not is_garbled(text):
        return "utf-8-sig"  # which needs no library, as the NumPy GPT has none
    from charset_normalizer import from_bytes

    matches = from_bytes(data, cp_isolation=ENCODINGS, threshold=float("inf"))
    ranked = sorted(matches, key=lambda match: ENCODINGS.index(match.encoding))
    return next((match.encoding for match in ranked if not is_garbled(str(match))), None)


def open_text(raw: Any, path: Path) -> TextIO:
    """The first megabyte decides the encoding. A later byte that does not fit it is an error."""
    head = raw.read(1 << 20)
    if len(head) == 1 << 20:  # end on a whole character: a newline, with the zero bytes that it has in UTF-16 or 32
        head = head[: head.rfind(b"\n") + 1] or head.decode(errors="ignore").encode()
        head += bytes(-len(head) % 4 * (b"\0" in head))
    if (encoding := encoding_of(head)) is None:
        raise UserError(f"{path} is garbled, or not text in a known encoding. Save it as UTF-8")
    raw.seek(0)
    return io.TextIOWrapper(raw, encoding)


def text_rows(text: TextIO) -> Iterator[Row]:
    line, source = 1, None
    while piece := text.read(CHARS_PER_DOCUMENT):
        piece += text.readline(CHARS_PER_DOCUMENT)
        source = source or piece[:1000]  # the same for all, so that the validation split sees one document
        yield Row(f"line {line}", {"text": piece.strip(), "source": source})
        line += piece.count("\n")
