"""A JSONL file that grows a row at a time, so that a rerun goes on where the last one stopped."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from xihe.base.errors import UserError
from xihe.base.files import locked


class Journal:
    """`mark` is in every row, and a file with other rows is never written to."""

    def __init__(self, path: Path, mark: dict[str, str]) -> None:
        self.path, self.mark = path, mark

    @classmethod
    def with_notes(cls, path: Path, mark: dict[str, str]) -> tuple["Journal", "Journal"]:
        """A data file, and a hidden one beside it that notes all work done, so that deleted rows stay deleted."""
        if path.suffix.lower() != ".jsonl":
            raise UserError(f"the output must be a .jsonl file, not {path}")
        return cls(path, mark), cls(path.with_name(f".{path.name}.done"), {})

    def lock(self) -> AbstractContextManager[None]:
        return locked(self.path.with_name(f".{self.path.name}.lock"), self.path)

    def read_notes(self, rows: "Journal") -> Iterator[dict[str, Any]]:
        """Removing the data file is how the user starts over."""
        if not rows.path.exists():
            self.path.unlink(missing_ok=True)
        return self.read()

    def read(self) -> Iterator[dict[str, Any]]:
        """The rows so far. Read them before appending: that also repairs a last line that a kill cut short."""
        if not self.path.exists():
            return
        opening, whole = self._line({}).removesuffix(b"}\n"), 0
        with self.path.open("r+b") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line) if line.decode("utf-8-sig").strip() else None
                except ValueError:
                    if not line.endswith(b"\n") and opening.startswith(line[: len(opening)]):
                        file.truncate(whole)
                        return
                    raise UserError(f"{self.path}, line {number}: not a JSON row. Fix it, or name a new file") from None
                if row is not None:
                    if not (isinstance(row, dict) and row.items() >= self.mark.items()):
                        wanted = json.dumps(self.mark, ensure_ascii=False)
                        raise UserError(f"{self.path}, line {number}: the row does not have {wanted}. Name a new file")
                    yield row
                whole += len(line)
            if whole and not line.endswith(b"\n"):  # as some editors save it
                file.write(b"\n")

    def _line(self, row: dict[str, Any]) -> bytes:
        return json.dumps(self.mark | row, ensure_ascii=False).encode() + b"\n"

    def append(self, *rows: dict[str, Any]) -> None:
        with self.path.open("ab") as file:
            file.write(b"".join(map(self._line, rows)))
            file.flush()
            os.fsync(file.fileno())
