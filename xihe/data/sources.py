"""From the paths that the user typed to the data files that they mean."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.data.fields import NO_FIELDS, Fields
from xihe.data.formats import UnknownColumns, format_of, read_rows
from xihe.data.layouts import is_layout, parse_record
from xihe.data.reader import Skipped, read_records
from xihe.data.records import Kind
from xihe.data.textfile import is_prose

# Skipped: hidden files, Word's lock files, and what Windows and macOS leave in folders and archives.
_SYSTEM_FILES = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|copying|notice|citation|changelog)([._-].*)?", re.I)
_INDEXES = ("dataset_info.json", "dataset_infos.json")  # of LLaMA-Factory and Hugging Face, which may be large
_MAX_METADATA_BYTES = 1 << 16


def named_paths(typed: Sequence[str]) -> list[Path]:
    """Each file or folder that was named, alone or in a comma-separated list."""
    names = (
        name for given in typed for name in ([given] if Path(given).exists() else map(str.strip, given.split(",")))
    )
    paths = [Path(name).expanduser() for name in names if name]
    if not paths:
        raise UserError("the data path is empty. Name a file or a folder")
    if missing := next((path for path in paths if not path.exists()), None):
        raise UserError(f"{missing}: no such file or folder (looked from {Path.cwd()})")
    return paths


def find_sources(
    typed: Sequence[str], fields: Fields = NO_FIELDS, mixed: bool = False
) -> list[tuple[Path, list[Path]]]:
    """`mixed` is for a command that takes documents and chats at once."""
    return [(path, _files_in(path, fields, mixed) if path.is_dir() else [path]) for path in named_paths(typed)]


def find_files(typed: Sequence[str], fields: Fields = NO_FIELDS, mixed: bool = False) -> list[Path]:
    return [file for _, files in find_sources(typed, fields, mixed) for file in files]


def visible_files(folder: Path) -> list[Path]:
    return list(_walk(folder, set()))


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(folder.resolve())  # links are followed, and may form a loop
    try:
        names = sorted(path.name for path in folder.iterdir() if not path.name.startswith(_SYSTEM_FILES))
    except OSError as error:
        log(f"Skipped the folder {folder}: {error.strerror}")
        return
    for path in (folder / name for name in names):
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from _walk(path, visited)


def holds_rows(path: Path, fields: Fields = NO_FIELDS) -> bool:
    """A table counts only with a known header: folders hold tables of credits and statistics too."""
    if path.name.lower() in _INDEXES:
        return False
    if path.suffix.lower() == ".txt":  # prose, unless it is a table or JSON under that name
        with suppress(UserError):
            first = next(read_rows(path), None)
            return bool(first and not is_prose(first)) or fields.are_in(path)
    if format_of(path) not in ("csv", "excel"):
        return format_of(path) in ("json", "parquet")
    try:
        next(read_rows(path), None)
    except UnknownColumns:
        return fields.are_in(path)
    return True


def _text_files(paths: Sequence[Path], beside_rows: bool) -> list[Path]:
    """Those that are not empty. Beside files of rows, a README or a licence only describes them."""
    texts = [path for path in paths if format_of(path) == "text" and path.stat().st_size]
    return [path for path in texts if not (beside_rows and _ABOUT_THE_DATA.fullmatch(path.name))]


def _first_kind(path: Path, fields: Fields) -> Kind | None:
    records = read_records(path, parse_record, Skipped(), fields=fields, note=lambda _: None)
    return next((record.kind for record in records), None)


def _is_metadata(path: Path, fields: Fields) -> bool:
    """One small JSON object of no known layout, such as metadata.json. A bad row of a known layout is not one."""
    if path.suffix.lower() != ".json" or path.stat().st_size > _MAX_METADATA_BYTES:
        return False
    rows = list(islice(read_rows(path), 2))
    if len(rows) != 1 or rows[0].problem or fields.are_in(path):
        return False
    return not (isinstance(rows[0].value, dict) and is_layout(rows[0].value)) and _first_kind(path, fields) is None


def _files_in(folder: Path, fields: Fields, mixed: bool) -> list[Path]:
    """Files of rows, and text files too unless the rows are chats or the like, which cannot be mixed with text."""
    visible = visible_files(folder)
    files = [path for path in visible if holds_rows(path, fields)]
    if (data := [path for path in files if not _is_metadata(path, fields)]) or _text_files(visible, beside_rows=True):
        files = data
    if not files and any(format_of(path) == "document" for path in visible):
        raise UserError(
            f"{folder} holds documents, such as PDF or Word. Turn them into rows with prepare_text.py first"
        )
    texts = _text_files(visible, beside_rows=bool(files))
    if texts and (mixed or not files or _first_kind(files[0], fields) == "text"):
        chosen = {*files, *texts}
        files = [path for path in visible if path in chosen]
    if not files:
        raise UserError(f"{folder} holds no data files: JSON, Parquet, text, or a table with a known header")
    if others := sorted(set(visible) - set(files)):
        names = ", ".join(path.name for path in others[:5]) + (", ..." if len(others) > 5 else "")
        _log_once(f"{folder}: passing over {len(others)} other file(s), which are read only if named: {names}")
    return files


_log_once = cache(log)  # a command may look the same paths up several times
