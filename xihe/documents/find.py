"""List the files under the paths that a user named, in the same order on every machine."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from xihe.base.errors import UserError
from xihe.data.sources import visible_files


class File(NamedTuple):
    path: Path
    source: str  # relative to the folder that was named


def find_documents(paths: Sequence[str | Path], ignore: Path | None = None) -> list[File]:
    files: dict[str, File] = {}  # by real path, so that a file named twice is read once
    for given in paths:
        path = Path(given).expanduser()
        if given == "" or not path.exists():
            raise UserError(f"{given or repr('')}: no such file or folder (looked from {Path.cwd()})")
        root, found = (path, visible_files(path)) if path.is_dir() else (path.parent, [path])
        for file in found:
            # A name unzipped in another encoding is not valid Unicode, and the rows must be.
            source = os.fsencode(file.relative_to(root).as_posix()).decode(errors="backslashreplace")
            files.setdefault(os.path.realpath(file), File(file, source))
    if ignore:
        files.pop(os.path.realpath(ignore), None)
    return list(files.values())
