"""Choose a file's reader. Each is imported when first needed, so text files need no PDF or OCR library."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from xihe.base.errors import UserError
from xihe.data.characters import clean
from xihe.documents.limits import MAX_FILE_BYTES, Unreadable, require_within

_PLAIN = (".txt", ".md", ".markdown")
_HTML = (".html", ".htm", ".xhtml")
_IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
SUFFIXES = (*_PLAIN, *_HTML, ".epub", ".pdf", ".docx", ".pptx", *_IMAGES)
_SAVE_AS = dict.fromkeys((".doc", ".rtf", ".odt", ".wps"), ".docx") | dict.fromkeys((".ppt", ".odp", ".dps"), ".pptx")
BLOCK = 1 << 16  # characters that are handled at once


class Reading(NamedTuple):
    text: str = ""
    problem: str | None = None  # why there is no text
    notes: tuple[str, ...] = ()  # about single pages, and what else was left out


def read_document(path: Path, ocr_engine: str, overflow: Path | None = None) -> Reading:
    """Whatever is wrong with the file is returned. Only a fault of the installation is raised.

    With `overflow`, only the text's first block is returned, and any more goes to that file.
    """
    notes: list[str] = []
    try:
        blocks = _clean_blocks(_extract(path, ocr_engine, notes.append))
        if overflow:
            text = next(blocks, "")
            for block in blocks:
                _append(overflow, block)
        else:
            text = "".join(blocks)
        return Reading(text, None if text else "no text was found in it", tuple(notes))
    except (ImportError, UserError):
        raise
    except Unreadable as error:
        return Reading(problem=str(error))
    except (PermissionError, FileNotFoundError) as error:
        return Reading(problem=error.strerror)
    except Exception as error:  # the parsers raise every kind of error over a damaged file
        return Reading(problem=f"it is damaged, or not a {path.suffix} file ({type(error).__name__}: {error})")


def _append(path: Path, text: str) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:  # no fault of the document, so it must not be skipped
        raise UserError(f"cannot write a temporary file ({error.strerror}). Free some space, or set TMPDIR") from None


def _clean_blocks(pieces: Iterable[str]) -> Iterator[str]:
    """Clean a line at a time, so that blank lines and indentation stay. Blank lines at the text's ends go."""
    lines: list[str] = []
    length, started = 0, False
    for piece in pieces:
        for found in re.finditer(r".*\n|.+", piece):
            line = clean(f"<\n{found[0]}>")[2:-1]  # the brackets keep clean() from stripping the line's ends
            has_text = bool(line.strip())
            if has_text and length >= BLOCK:
                block = "".join(lines)
                yield (body := block.rstrip())
                lines, length = [block[len(body) :]], 0
            if started := started or has_text:
                lines.append(line)
                length += len(line)
    if lines:
        yield "".join(lines).rstrip()


def _extract(path: Path, ocr_engine: str, note: Callable[[str], None]) -> Iterable[str]:
    """The text, in pieces."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        fix = f". Save it as {_SAVE_AS[suffix]}" if suffix in _SAVE_AS else ""
        raise Unreadable(f"{suffix or 'a name without a suffix'} is not a supported type{fix}")
    if not (size := path.stat().st_size):
        raise Unreadable("it is empty")
    require_within(size, MAX_FILE_BYTES, "bytes")
    if suffix in _PLAIN:
        from xihe.documents.plain import read_plain

        return read_plain(path)
    if suffix in _HTML:
        from xihe.documents.webpage import read_html

        return read_html(path, note)
    if suffix == ".epub":
        from xihe.documents.epub import read_epub

        return read_epub(path, note)
    if suffix == ".docx":
        from xihe.documents.word import read_word

        return read_word(path, note)
    if suffix == ".pptx":
        from xihe.documents.slides import read_slides

        return read_slides(path, note)
    if suffix == ".pdf":
        from xihe.documents.pdf import read_pdf

        return [clean(read_pdf(path, ocr_engine, note))]
    from xihe.documents.ocr import read_image

    return [clean(read_image(path, ocr_engine, note))]
