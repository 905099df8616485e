"""Locking, read errors and format versions, for both data folders and checkpoints."""

import sqlite3
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from xihe.base.errors import UserError


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Hold a lock that the system frees however the process ends. SQLite's is the standard library's portable one."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".lock").touch()  # a read-only folder fails here, with the system's own message
    with closing(sqlite3.connect(folder / ".lock", timeout=0)) as lock:
        try:
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except sqlite3.OperationalError:
            raise UserError(f"another run is writing {folder}. Wait for it, or use another folder") from None
        yield


@contextmanager
def explain_read_errors(path: Path, command: str) -> Iterator[None]:
    """Explain a file that is missing, damaged or of another kind. `command` is what writes such files."""
    if not path.is_file():
        problem = "this is a folder, not a file" if path.is_dir() else "no such file"
        raise UserError(f"{path}: {problem}. Name one that `python -m gpt_from_scratch.{command}` wrote")
    try:
        yield
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise UserError(
            f"{path} is damaged, or is not a file that `gpt_from_scratch.{command}` wrote.\n"
            "Name another, or move it away and make it again"
        ) from None


def check_version(stored: Any, version: int, path: Path) -> None:
    if stored["version"] != version:
        raise UserError(f"{path} has format {stored['version']}, and this Xihe reads format {version}. Update Xihe")
