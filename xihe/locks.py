"""Keeping two runs from writing one thing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from xihe.errors import UserError


@contextmanager
def locked(lock_path: Path, guarded: Path) -> Iterator[None]:
    """The system frees the lock however the process ends."""
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise UserError(f"another run is writing {guarded}. Wait for it, or use another name") from None
    with held:
        yield
