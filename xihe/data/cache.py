"""Tokenize a file once into flat arrays on disk, and map them instead of loading them."""

import hashlib
import inspect
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from xihe.base.console import log, progress_bar
from xihe.base.files import atomic_folder, file_fingerprint, fingerprint
from xihe.data.fields import NO_FIELDS, Fields
from xihe.data.formats import format_of
from xihe.data.layouts import parse_record
from xihe.data.reader import Skipped, bad_row_error, read_records
from xihe.data.records import BadRow, Document, Kind, Record
from xihe.data.tokenizer import Tokenizer

RECORD = np.dtype([("start", "<i8"), ("length", "<i8"), ("origin", "<u8")])
HASH = np.dtype("<u8")
_CHARS_PER_CHUNK = 1_000_000
_CHECKSUM_BYTES = 4
_MAX_OPEN_MAPS = 64  # each keeps its file open, and a process may be allowed as few as 256
_MAX_FILES_NAMED = 10


def cache_home() -> Path:
    return Path(os.environ.get("XIHE_CACHE_DIR") or Path.home() / ".cache" / "xihe")


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def code_fingerprint(*things: Any) -> str:
    """A hash of the source files that define these classes and functions."""
    return fingerprint(*(file_fingerprint(Path(inspect.getfile(thing))) for thing in things))


@cache
def _reader_fingerprint() -> str:
    """The reader's own code is part of each key, so an upgrade can never be served stale tokens."""
    return fingerprint(*map(file_fingerprint, sorted(Path(__file__).parent.glob("*.py"))))


def _checksum(file: IO[bytes], size: int) -> bytes:
    crc = 1  # not 0, which is also what a zeroed file would end with
    for start in range(0, size, 1 << 20):
        crc = zlib.crc32(file.read(min(1 << 20, size - start)), crc)
    return crc.to_bytes(_CHECKSUM_BYTES)


@contextmanager
def _checked_write(path: Path) -> Iterator[IO[bytes]]:
    """Each file ends with its checksum, so one that a crash or the disk has damaged is never used."""
    with path.open("w+b") as file:
        yield file
        size = file.tell()
        file.seek(0)
        checksum = _checksum(file, size)
        file.seek(size)
        file.write(checksum)


def _is_whole(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _checksum(file, path.stat().st_size - _CHECKSUM_BYTES) == file.read()
    except FileNotFoundError:
        return False


def _loaded(path: Path, dtype: Any) -> np.ndarray:
    return np.frombuffer(memoryview(path.read_bytes())[:-_CHECKSUM_BYTES], dtype)


@lru_cache(_MAX_OPEN_MAPS)
def _mapped(path: Path, dtype: str) -> np.ndarray:
    length = (path.stat().st_size - _CHECKSUM_BYTES) // np.dtype(dtype).itemsize
    return np.asarray(np.memmap(path, dtype, "r", shape=length)) if length else np.empty(0, dtype)


class TokenFile:
    """A data file's `tokens`, which of them are targets, and where its `records` lie. A pair is two records."""

    def __init__(
        self, path: Path, tokenizer: Tokenizer, skip_bad_rows: bool, fields: Fields = NO_FIELDS, quiet: bool = False
    ) -> None:
        self.path = path
        self.fingerprint = file_fingerprint(path)
        cache_home().mkdir(parents=True, exist_ok=True, mode=0o700)  # tokens are the user's text
        day = tokenizer.format.training_day
        form = format_of(path), path.suffixes
        key = fingerprint(self.fingerprint, form, vars(fields), tokenizer.fingerprint, day, _reader_fingerprint())
        self._folder = cache_home() / key

        def tokenize() -> None:
            if not quiet:
                log(f"Tokenizing {path}")
            shutil.rmtree(self._folder, ignore_errors=True)
            with atomic_folder(self._folder) as draft:
                _tokenize(path, tokenizer, skip_bad_rows, fields, draft)

        self._ensure(["facts.bin", "records.bin", "tokens.bin", "targets.bin"], tokenize)
        _mapped.cache_clear()  # a file that was built again is another file under the same name
        facts = json.loads(_loaded(self._folder / "facts.bin", np.uint8).tobytes())
        self.kind: Kind | None = facts["kind"]
        self.skipped = Skipped(**facts["skipped"])
        self.notes: list[str] = facts["notes"]
        self.records = _loaded(self._folder / "records.bin", RECORD)
        self._dtype: str = facts["dtype"]
        if self.skipped.count and not skip_bad_rows:
            raise bad_row_error(path, self.skipped.examples[0])
        self.skipped.report(path)
        if not quiet:
            _log_notes([self])

    def _ensure(self, names: list[str], build: Callable[[], None]) -> None:
        """Build these files if they are missing or damaged."""
        paths = [self._folder / name for name in names]
        if all(map(_is_whole, paths)):
            return
        with FileLock(f"{self._folder}.lock"):  # ranks wait while one of them builds
            if not all(map(_is_whole, paths)):
                if any(path.exists() for path in paths):
                    log(f"The cached tokens of {self.path} are damaged, and are made again")
                build()

    @property
    def tokens(self) -> np.ndarray:
        return _mapped(self._folder / "tokens.bin", self._dtype)

    @property
    def is_target(self) -> np.ndarray:
        return _mapped(self._folder / "targets.bin", "bool")

    def record(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        start, length, _ = self.records[index].item()
        return self.tokens[start : start + length].astype(np.int64), self.is_target[start : start + length]

    def scan(self) -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        """Every record's start, origin, tokens and targets. Read, not mapped: mapped pages would pile up in memory."""
        dtype = np.dtype(self._dtype)
        with (self._folder / "tokens.bin").open("rb") as tokens, (self._folder / "targets.bin").open("rb") as targets:
            for record in self.records:
                start, length, origin = record.item()
                ids = np.frombuffer(tokens.read(length * dtype.itemsize), dtype)
                yield start, origin, ids, np.frombuffer(targets.read(length), np.bool_)

    def record_hashes(self) -> np.ndarray:
        """A hash of each whole record, so that it does not matter how --max_seq_len cuts them."""
        return self.derived("hashes", HASH, lambda: (digest(ids.tobytes()) for *_, ids, _ in self.scan()))

    def derived(self, key: str, dtype: np.dtype, compute: Callable[[], Iterable[Any]]) -> np.ndarray:
        """A table computed from the tokens, cached beside them."""
        path = self._folder / f"{key}.bin"

        def write() -> None:
            table = np.fromiter(compute(), dtype)
            with _checked_write(path) as file:
                file.write(table.tobytes())

        self._ensure([path.name], write)
        return _loaded(path, dtype)


def token_files(paths: Sequence[Path], tokenizer: Tokenizer, skip_bad_rows: bool, fields: Fields) -> list[TokenFile]:
    """Many files get one line in the log, and one for each thing that was left out of them."""
    if len(paths) <= _MAX_FILES_NAMED:
        return [TokenFile(path, tokenizer, skip_bad_rows, fields) for path in paths]
    log(f"Reading {len(paths):,} files")
    with progress_bar(iterable=paths, unit=" files") as bar:
        files = [TokenFile(path, tokenizer, skip_bad_rows, fields, quiet=True) for path in bar]
    _log_notes(files)
    return files


def _log_notes(files: Sequence[TokenFile]) -> None:
    paths_of: dict[str, list[Path]] = {}
    for file in files:
        for note in file.notes:
            paths_of.setdefault(note, []).append(file.path)
    for note, (first, *others) in paths_of.items():
        log(f"{first} and {len(others):,} more file(s): {note}" if others else f"{first}: {note}")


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
        return tokenizer.check(record)

    skipped, start, untrained = Skipped(), 0, 0
    notes: list[str] = []
    records = read_records(path, parse_one_kind, skipped if skip_bad_rows else None, fields=fields, note=notes.append)
    dtype = "<u2" if tokenizer.vocab_size <= 2**16 else "<u4"
    with (
        _checked_write(folder / "tokens.bin") as tokens,
        _checked_write(folder / "targets.bin") as targets,
        _checked_write(folder / "records.bin") as index,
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
    if untrained:
        notes.append(
            f"{untrained:,} earlier answer(s) are context, not targets, because the model's chat template drops their "
            "reasoning or text from the history. To train on one, end a row with it."
        )
    with _checked_write(folder / "facts.bin") as file:
        file.write(json.dumps({"kind": kind, "dtype": dtype, "skipped": asdict(skipped), "notes": notes}).encode())
