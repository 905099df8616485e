"""Tokenize a file once into flat arrays on disk, and map them instead of loading them."""

import hashlib
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from xihe.base.console import log, progress_bar
from xihe.base.files import atomic_folder, atomic_write, file_fingerprint, fingerprint, read_json, write_json
from xihe.data.fields import NO_FIELDS, Fields
from xihe.data.formats import format_of
from xihe.data.layouts import parse_record
from xihe.data.reader import Skipped, bad_row_error, read_records
from xihe.data.records import BadRow, Document, Kind, Record
from xihe.data.tokenizer import Tokenizer

RECORD = np.dtype([("start", "<i8"), ("length", "<i8"), ("origin", "<u8")])
HASH = np.dtype("<u8")
_CHARS_PER_CHUNK = 1_000_000


def cache_home() -> Path:
    return Path(os.environ.get("XIHE_CACHE_DIR") or Path.home() / ".cache" / "xihe")


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def code_fingerprint(*things: Any) -> str:
    """A hash of the source files that define these classes and functions."""
    return fingerprint(*(file_fingerprint(Path(inspect.getfile(thing))) for thing in things))


def _mapped(path: Path, dtype: Any) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


class TokenFile:
    """A data file's `tokens`, which of them are targets, and where its `records` lie. A pair is two records."""

    def __init__(self, path: Path, tokenizer: Tokenizer, skip_bad_rows: bool, fields: Fields = NO_FIELDS) -> None:
        self.path = path
        self.fingerprint = file_fingerprint(path)
        # The reader's own code is part of the key, so an upgrade can never be served stale tokens.
        code = [file_fingerprint(file) for file in sorted(Path(__file__).parent.glob("*.py"))]
        cache_home().mkdir(parents=True, exist_ok=True, mode=0o700)  # tokens are the user's text
        day = tokenizer.format.training_day
        key = fingerprint(self.fingerprint, format_of(path), vars(fields), tokenizer.fingerprint, day, code)
        self._folder = cache_home() / key
        self._lock = FileLock(f"{self._folder}.lock")  # ranks wait while one of them tokenizes
        with self._lock:
            if not self._folder.exists():
                log(f"Tokenizing {path}")
                with atomic_folder(self._folder) as draft:
                    _tokenize(path, tokenizer, skip_bad_rows, fields, draft)
        facts = read_json(self._folder / "facts.json")
        self.kind: Kind | None = facts["kind"]
        self.skipped = Skipped(**facts["skipped"])
        if self.skipped.count and not skip_bad_rows:
            raise bad_row_error(path, self.skipped.examples[0])
        self.skipped.report(path)
        for note in facts["notes"]:
            log(f"{path}: {note}")
        if facts["untrained"]:
            log(
                f"{path}: {facts['untrained']:,} earlier answer(s) are context, not targets, because the model's chat "
                "template drops their reasoning or text from the history. To train on one, end a row with it."
            )
        self.tokens = _mapped(self._folder / "tokens.bin", facts["dtype"])
        self.is_target = _mapped(self._folder / "targets.bin", np.bool_)
        self.records = _mapped(self._folder / "records.bin", RECORD)

    def record(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        start, length, _ = self.records[index].item()
        return self.tokens[start : start + length].astype(np.int64), self.is_target[start : start + length]

    def scan(self) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        """Every record's start, origin, tokens and targets. Read, not mapped: mapped pages would pile up in memory."""
        with (self._folder / "tokens.bin").open("rb") as tokens, (self._folder / "targets.bin").open("rb") as targets:
            for record in self.records:
                start, length, origin = record.item()
                ids = np.frombuffer(tokens.read(length * self.tokens.itemsize), self.tokens.dtype)
                yield start, origin, ids, np.frombuffer(targets.read(length), np.bool_)

    def record_hashes(self) -> np.ndarray:
        """A hash of each whole record, so that it does not matter how --max_seq_len cuts them."""
        return self.derived("hashes", HASH, lambda: (digest(ids.tobytes()) for *_, ids, _ in self.scan()))

    def derived(self, key: str, dtype: np.dtype, compute: Callable[[], Iterable[Any]]) -> np.ndarray:
        """A table computed from the tokens, cached beside them."""
        path = self._folder / f"{key}.bin"
        with self._lock:
            if not path.exists():
                with atomic_write(path) as file:
                    file.write(np.fromiter(compute(), dtype).tobytes())
        return _mapped(path, dtype)


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    chunk: list[Record] = []
    size = 0
    for record in records:
        chunk.append(record)
        size += 100  # what a record costs however short it is
        for part in record.parts:
            size += len(part.text) if isinstance(part, Document) else sum(len(turn.content) for turn in part.turns)
        if size >= _CHARS_PER_CHUNK:
            yield chunk
            chunk, size = [], 0
    yield chunk


def _last_answer(is_target: list[bool]) -> list[bool]:
    """A pair's earlier answers are only its context."""
    start = max(at for at in range(1, len(is_target)) if is_target[at] and not is_target[at - 1])
    return [False] * start + is_target[start:]


def _tokenize(path: Path, tokenizer: Tokenizer, skip_bad_rows: bool, fields: Fields, folder: Path) -> None:
    kind: Kind | None = None

    def parse_one_kind(row: Any) -> Record:
        nonlocal kind
        record = parse_record(row)
        kind = kind or record.kind
        if record.kind != kind:
            raise BadRow(f"this row is {record.kind}, but the rows above are {kind}. Keep them in separate files")
        tokenizer.check(record)
        return record

    skipped, start, untrained = Skipped(), 0, 0
    notes: list[str] = []
    records = read_records(path, parse_one_kind, skipped if skip_bad_rows else None, fields=fields, note=notes.append)
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "targets.bin").open("wb") as targets,
        (folder / "records.bin").open("wb") as index,
        progress_bar(unit=" rows") as bar,
    ):
        for chunk in _chunks(records):
            parts = [part for record in chunk for part in record.parts]
            for part, (ids, is_target, left_out) in zip(parts, tokenizer.encode_records(parts), strict=True):
                tokens.write(np.array(ids, dtype).tobytes())
                targets.write(bytes(_last_answer(is_target) if kind == "pair" else is_target))
                index.write(np.array((start, len(ids), digest(part.origin.encode())), RECORD).tobytes())
                start += len(ids)
                untrained += left_out * (kind == "chat")
            bar.update(len(chunk))
        for file in (tokens, targets, index):
            file.flush()
            os.fsync(file.fileno())
    facts = {"kind": kind, "dtype": dtype, "skipped": asdict(skipped), "untrained": untrained, "notes": notes}
    write_json(folder / "facts.json", facts)
