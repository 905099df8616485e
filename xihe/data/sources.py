"""From the paths that the user typed to the data files that they mean."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from xihe.console import log
from xihe.data.formats import UnknownColumns, format_of, read_rows
from xihe.errors import UserError


def find_sources(paths: Sequence[str]) -> list[tuple[Path, list[Path]]]:
    """Each file or folder that was named, alone or in a comma-separated list, with its data files."""
    sources = []
    for given in paths:
        for name in [given] if Path(given).exists() else filter(None, map(str.strip, given.split(","))):
            path = Path(name).expanduser()
            if not path.exists():
                raise UserError(f"{path}: no such file or folder (looked from {Path.cwd()})")
            sources.append((path, _files_in(path) if path.is_dir() else [path]))
    if not sources:
        raise UserError("the data path is empty. Name a file or a folder")
    return sources


def find_files(paths: Sequence[str]) -> list[Path]:
    return [file for _, files in find_sources(paths) for file in files]


def visible_files(folder: Path) -> list[Path]:
    """Not hidden ones, nor the locks that Office leaves beside an open file."""
    paths = sorted(folder.rglob("*"), key=Path.as_posix)
    return [p for p in paths if p.is_file() and not any(n.startswith((".", "~$")) for n in p.relative_to(folder).parts)]


def holds_rows(path: Path) -> bool:
    """A table counts only with a known header: folders hold tables of credits and statistics too."""
    if format_of(path) not in ("csv", "excel"):
        return format_of(path) in ("json", "parquet")
    try:
        next(read_rows(path), None)
    except UnknownColumns:
        return False
    return True


def _files_in(folder: Path) -> list[Path]:
    """Text files count only where there are no rows, beside which they are a README or a licence."""
    visible = visible_files(folder)
    files = list(filter(holds_rows, visible))
    if not files and any(format_of(path) == "document" for path in visible):
        raise UserError(
            f"{folder} holds documents, such as PDF or Word. Turn them into rows with prepare_text.py first"
        )
    files = files or [path for path in visible if format_of(path) == "text"]
    if not files:
        raise UserError(f"{folder} holds no data files: JSON, Parquet, text, or a table with a known header")
    if others := sorted(set(visible) - set(files)):
        names = ", ".join(path.name for path in others[:5]) + (", ..." if len(others) > 5 else "")
        _log_once(f"{folder}: passing over {len(others)} other file(s), which are read only if named: {names}")
    return files


_log_once = cache(log)  # a command may look the same paths up several times
