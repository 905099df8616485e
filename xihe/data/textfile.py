"""Text in whatever encoding it was saved in, and a text file as a document."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from xihe.base.errors import UserError
from xihe.data.records import Row

CHARS_PER_DOCUMENT = 250_000  # a longer file is cut at line ends, so that it is never in memory whole
HEAD_BYTES = 1 << 20
# With more Latin code pages to choose from, chardet would read naïve as Latvian.
ENCODINGS = ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "big5", "cp932", "cp949", "cp1252", "cp1251"]
_GBK_CHARACTER = re.compile(rb"[\xa1-\xfe]{2}|\xa8[\x40-\x7e]")  # the common ones, and dashes


def _detect(data: bytes) -> str | None:
    import chardet

    found = chardet.detect(
        data, include_encodings=ENCODINGS, max_bytes=len(data), prefer_superset=True, no_match_encoding=None
    )
    # chardet goes by the language, so English saved as GBK would turn It’s into It¡¯s. A Western letter stands alone.
    is_east_asian = found["language"] in ("zh", "ja", "ko") and found["confidence"] > 0.2
    if not is_east_asian and 0 not in data and _GBK_CHARACTER.sub(b"", data).isascii():
        return "gb18030"
    return found["encoding"]


def encoding_of(data: bytes, is_whole: bool = True) -> str | None:
    """None if the bytes are not text, or are damaged. Unless `is_whole`, they may end inside a character."""
    as_utf8, length = codecs.utf_8_decode(data, "ignore", is_whole)
    in_utf8 = len(as_utf8.encode()) - len(as_utf8.encode("ascii", "ignore"))  # bytes of valid non-ASCII characters
    non_ascii = length - len(data.decode("ascii", "ignore"))
    is_wide = data.count(0) > 0.05 * len(data)  # UTF-16 and UTF-32 are full of zero bytes
    if not is_wide and in_utf8 >= 0.8 * non_ascii:
        encoding: str | None = "utf-8-sig"  # needs no library, as the NumPy GPT has none. A stray byte is damage
    else:
        encoding = _detect(data)
    try:
        if encoding:
            codecs.getincrementaldecoder(encoding)().decode(data, is_whole)
    except UnicodeError:
        return None
    return encoding


def open_text(raw: Any, path: Path) -> TextIO:
    """The first megabyte decides the encoding. A later byte that does not fit it is an error."""
    head = raw.read(HEAD_BYTES)
    if (encoding := encoding_of(head, is_whole=len(head) < HEAD_BYTES)) is None:
        raise UserError(f"{path} is cut off, mixes encodings, or is not text. Save it as UTF-8")
    raw.seek(0)
    return io.TextIOWrapper(raw, encoding)


def text_rows(text: TextIO) -> Iterator[Row]:
    line, source = 1, None
    while piece := text.read(CHARS_PER_DOCUMENT):
        piece += text.readline(CHARS_PER_DOCUMENT)
        source = source or piece[:1000]  # the same for all, so that the validation split sees one document
        yield Row(f"line {line}", {"text": piece.strip(), "source": source})
        line += piece.count("\n")


def is_prose(row: Row) -> bool:
    """Whether a file's first row is one that `text_rows` gives."""
    return row.place == "line 1" and isinstance(row.value, dict) and row.value.keys() == {"text", "source"}
