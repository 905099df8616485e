"""Atomic writes, locks and content fingerprints."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from xihe.base.console import log
from xihe.base.errors import UserError, explain_full_disk


def _draft(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.partial")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


class Drafts:
    """Files and folders under hidden names, and the earlier ones that are to make way for them."""

    def __init__(self) -> None:
        self.written: dict[Path, Path] = {}
        self.moves: dict[Path, Path] = {}

    def of(self, path: Path) -> Path:
        """Where to write what will become `path`."""
        draft = self.written[path] = _draft(path)
        _remove(draft)  # left by a killed process
        return draft

    @contextmanager
    def open(self, path: Path) -> Iterator[IO[bytes]]:
        with self.of(path).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def move_aside(self, path: Path, destination: Path) -> None:
        if path.exists():
            destination.parent.mkdir(parents=True, exist_ok=True)
            self.moves[path] = destination

    def keep_if_different(self, path: Path) -> None:
        """Once its draft is written. The earlier file is kept hidden, so that it is not read with its folder."""
        if path.exists() and (earlier := file_fingerprint(path)) != file_fingerprint(self.written[path]):
            self.move_aside(path, path.parent / ".replaced" / earlier / path.name)

    def commit(self) -> None:
        with ExitStack() as undo:  # even a rename can find no room
            for path, destination in self.moves.items():
                shutil.move(path, destination)
                undo.callback(shutil.move, destination, path)
            for path, draft in self.written.items():
                if not path.exists():
                    draft.replace(path)
                    undo.callback(path.rename, draft)
                elif draft.is_dir():  # a rename cannot replace a folder
                    for file in draft.iterdir():
                        file.replace(path / file.name)
                else:
                    draft.replace(path)
            undo.pop_all()


@contextmanager
def atomic_group(name: Path) -> Iterator[Drafts]:
    """Nothing is moved or replaced until every draft is whole. If the disk fills first, the error names `name`."""
    group = Drafts()
    try:
        with explain_full_disk(name):
            yield group
            group.commit()
    finally:
        for draft in group.written.values():
            _remove(draft)


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write `path` so that a crash at any moment leaves the old file or the new one, whole."""
    with atomic_group(path) as drafts, drafts.open(path) as file:
        yield file


@contextmanager
def replacing(path: Path) -> Iterator[Drafts]:
    """For a draft of `path`. A different earlier file is kept."""
    with atomic_group(path) as drafts:
        yield drafts
        drafts.keep_if_different(path)
    if path in drafts.moves:
        log(f"Moved the earlier {path} to {drafts.moves[path]}")


@contextmanager
def replacing_write(path: Path) -> Iterator[IO[bytes]]:
    with replacing(path) as drafts, drafts.open(path) as file:
        yield file


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Fill a folder that appears at `path` only when complete. By then `path` must be absent or empty."""
    with atomic_group(path) as drafts:
        (draft := drafts.of(path)).mkdir()
        yield draft
        if path.is_dir():
            path.rmdir()


def sync_folder(folder: Path) -> None:
    """Wait until what a library wrote there is on the disk."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("r+b") as file:
            os.fsync(file.fileno())


@contextmanager
def locked(lock_path: Path, guarded: Path) -> Iterator[None]:
    """Keep two runs from writing `guarded`. The system frees the lock however the process ends."""
    from filelock import FileLock, Timeout  # here, so that the NumPy GPT needs NumPy alone

    lock_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise UserError(f"another run is writing {guarded}. Wait for it, or use another name") from None
    with held:
        yield


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # a recorded file name need not be valid Unicode


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=2) + "\n")


def write_jsonl(path: Path, rows: list[Any]) -> None:
    write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def file_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
