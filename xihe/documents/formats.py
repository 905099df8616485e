"""Choose a file's reader. Each is imported when first needed, so text files need no PDF or OCR library."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from xihe.base.errors import UserError
from xihe.data.characters import clean
from xihe.documents.limits import MAX_FILE_BYTES, Unreadable, require_within

_PLAIN = (".txt", ".md", ".markdown")
_HTML = (".html", ".htm", ".xhtml")
_IMAGES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
SUFFIXES = (*_PLAIN, *_HTML, ".pdf", ".docx", *_IMAGES)


class Reading(NamedTuple):
    text: str = ""
    problem: str | None = None  # why there is no text
    notes: tuple[str, ...] = ()  # about single pages


def read_document(path: Path, ocr_engine: str) -> Reading:
    """Whatever is wrong with the file is returned. Only a fault of the installation is raised."""
    notes: list[str] = []
    try:
        text = clean(_extract(path, ocr_engine, notes.append))
        return Reading(text, None if text else "no text was found in it", tuple(notes))
    except (ImportError, UserError):
        raise
    except Unreadable as error:
        return Reading(problem=str(error))
    except (PermissionError, FileNotFoundError) as error:
        return Reading(problem=error.strerror)
    except Exception as error:  # the parsers raise every kind of error over a damaged file
        return Reading(problem=f"it is damaged, or not a {path.suffix} file ({type(error).__name__}: {error})")


def _extract(path: Path, ocr_engine: str, note: Callable[[str], None]) -> str:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        fix = ". Save it as .docx" if suffix in (".doc", ".rtf", ".odt", ".wps") else ""
        raise Unreadable(f"{suffix or 'a name without a suffix'} is not a supported type{fix}")
    if not (size := path.stat().st_size):
        raise Unreadable("it is empty")
    require_within(size, MAX_FILE_BYTES, "bytes")
    if suffix in _PLAIN:
        from xihe.documents.plain import read_plain

        return read_plain(path)
    if suffix in _HTML:
        from xihe.documents.webpage import read_html

        return read_html(path)
    if suffix == ".docx":
        from xihe.documents.word import read_word

        return read_word(path)
    if suffix == ".pdf":
        from xihe.documents.pdf import read_pdf

        return read_pdf(path, ocr_engine, note)
    from xihe.documents.ocr import read_image

    return read_image(path, ocr_engine, note)
