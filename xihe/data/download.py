"""A file that appears only when it is whole, and whose writing goes on after a break."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.base.files import locked, read_json, replacing, write_json


class Download:
    def __init__(self, file: IO[bytes], note_path: Path) -> None:
        self.file, self._note_path = file, note_path

    def resume(self, source: str, restart: bool) -> dict[str, Any]:
        """What was last given to `keep`, or {}. All that was written since is dropped."""
        if restart or not self._note_path.exists():
            self._note_path.unlink(missing_ok=True)
            self.file.truncate(0)
            return {}
        with suppress(ValueError, KeyError):  # the note is damaged
            note = read_json(self._note_path)
            if note["source"] == source and note["size"] <= self.file.seek(0, os.SEEK_END):
                self.file.truncate(note["size"])
                return note["progress"]
        raise UserError(
            "the unfinished rows are of other data or other fields, or the data set has changed since. "
            "Name another --output_path, or add --restart to drop them"
        )

    def sync(self) -> int:
        self.file.flush()
        os.fsync(self.file.fileno())
        return self.file.seek(0, os.SEEK_END)

    def keep(self, source: str, progress: dict[str, Any]) -> None:
        write_json(self._note_path, {"source": source, "size": self.sync(), "progress": progress})


@contextmanager
def downloading(path: Path) -> Iterator[Download]:
    unfinished, note, lock = (path.with_name(f".{path.name}.{kind}") for kind in ("unfinished", "progress", "lock"))
    with locked(lock, path):
        try:
            with replacing(path) as drafts:
                with unfinished.open("ab") as file:
                    yield (download := Download(file, note))
                    download.sync()
                note.unlink(missing_ok=True)
                unfinished.replace(drafts.of(path))
        finally:
            if note.exists():
                log(f"The rows so far are kept in {unfinished}. The command that began them goes on from there.")
            else:
                unfinished.unlink(missing_ok=True)
