"""List the files under the paths that a user named, in the same order on every machine."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from xihe.console import log
from xihe.errors import UserError

# Nobody's writing: hidden files, Word's lock files, and what Windows and macOS leave in folders and archives.
_LITTER = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")


class File(NamedTuple):
    path: Path
    source: str  # relative to the folder that was named


def find_documents(paths: Sequence[str | Path], ignore: Path | None = None) -> list[File]:
    files: dict[str, File] = {}  # by real path, so that a file named twice is read once
    for given in paths:
        path = Path(given).expanduser()
        if given == "" or not path.exists():
            raise UserError(f"{given or repr('')}: no such file or folder (looked from {Path.cwd()})")
        root, found = (path, _walk(path, set())) if path.is_dir() else (path.parent, [path])
        for file in found:
            # A name unzipped in another encoding is not valid Unicode, and the rows must be.
            source = os.fsencode(file.relative_to(root).as_posix()).decode(errors="backslashreplace")
            files.setdefault(os.path.realpath(file), File(file, source))
    if ignore:
        files.pop(os.path.realpath(ignore), None)
    return list(files.values())


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(folder.resolve())  # links are followed, and may form a loop
    try:
        names = sorted(path.name for path in folder.iterdir() if not path.name.startswith(_LITTER))
    except OSError as error:
        log(f"Skipped the folder {folder}: {error.strerror}")
        return
    for path in (folder / name for name in names):
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from _walk(path, visited)
