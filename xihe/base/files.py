"""Atomic writes, locks and content fingerprints."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from xihe.base.console import log
from xihe.base.errors import UserError


def _draft(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write `path` so that a crash at any moment leaves the old file or the new one, whole."""
    draft = _draft(path)
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing_write(path: Path) -> Iterator[IO[bytes]]:
    """As `atomic_write`, but a different earlier file is kept, hidden so that it is not read with its folder."""
    with atomic_write(path) as file:
        yield file
        file.flush()
        if path.exists() and (earlier := file_fingerprint(path)) != file_fingerprint(_draft(path)):
            kept = path.parent / ".replaced" / earlier / path.name
            kept.parent.mkdir(parents=True, exist_ok=True)
            path.replace(kept)
            log(f"Moved the earlier {path} to {kept}")


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Fill a folder that appears at `path` only when complete. By then `path` must be absent or empty."""
    draft = _draft(path)
    shutil.rmtree(draft, ignore_errors=True)  # left by a killed process
    draft.mkdir()
    try:
        yield draft
        if path.is_dir():
            path.rmdir()
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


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
