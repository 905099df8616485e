"""From files and folders to de-duplicated chunks."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from xihe.base.console import log, progress_bar
from xihe.base.errors import UserError
from xihe.base.flags import Flags, option
from xihe.data.sources import visible_files
from xihe.documents.chunking import split_text
from xihe.documents.duplicates import Duplicates, differences
from xihe.documents.formats import BLOCK, SUFFIXES, Reading, read_document
from xihe.documents.workers import map_in_processes


@dataclass(kw_only=True)
class DocumentOptions(Flags):
    chunk_size: int = option(512, "most characters (not tokens) in a chunk", at_least=2)
    min_len: int = option(20, "characters: a shorter tail joins other text, a shorter file is dropped", at_least=0)
    ocr_engine: Literal["rapidocr", "easyocr"] = option("rapidocr", "reads images, and scanned or garbled pages")
    drop_near_duplicates: bool = option(False, "also drop chunks that nearly repeat another, and list them")
    keep_near_duplicates: bool | None = option(None, "the opposite of --drop_near_duplicates, and the default")
    read_workers: int | None = option(None, "files read at once (default: one a core, up to 8)", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chunk_size < 2 * self.min_len:  # or a text just over one chunk could not be cut in two
            raise UserError(f"--chunk_size {self.chunk_size} must be at least twice --min_len {self.min_len}")
        if self.drop_near_duplicates and self.keep_near_duplicates:
            raise UserError("give --drop_near_duplicates or --keep_near_duplicates, not both")
        self.drop_near_duplicates |= self.keep_near_duplicates is False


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


_CRASHED = Reading(problem="its reader crashed or ran out of memory")


class Chunk(NamedTuple):
    text: str
    source: str


@dataclass
class Tally:
    files: int = 0  # that gave text
    skipped_files: int = 0
    chunks: int = 0  # that were kept
    too_short: int = 0
    exact_duplicates: int = 0
    near_duplicates: int = 0


def read_chunks(
    paths: Sequence[str | Path], options: DocumentOptions, tally: Tally | None = None, ignore: Path | None = None
) -> Iterator[Chunk]:
    """Yield the chunks of the documents at `paths`, always in the same order, and log whatever is left out.

    `tally` is filled on the way, and `ignore` is the caller's own output. No chunk at all is a UserError.
    """
    tally = tally or Tally()
    with closing(Duplicates(near=options.drop_near_duplicates)) as duplicates:
        for source, blocks in _texts(find_documents(paths, ignore), options, tally):
            for text in split_text(blocks, options.chunk_size, options.min_len):
                if duplicates.is_exact(text):
                    tally.exact_duplicates += 1
                elif original := duplicates.near_original(text, source):
                    tally.near_duplicates += 1
                    changes = differences(original.text, text)
                    log(f"Dropped from {source}, as a near duplicate of {original.source}: {text[:40]!r}... {changes}")
                else:
                    tally.chunks += 1
                    yield Chunk(text, source)
    if not tally.chunks:
        raise UserError(f"no usable text in {', '.join(map(str, paths))}. These types are read: {' '.join(SUFFIXES)}")


def _texts(files: list[File], options: DocumentOptions, tally: Tally) -> Iterator[tuple[str, Iterator[str]]]:
    """Each usable file's source and text. A long text waits on disk, so that no process holds it whole."""
    with TemporaryDirectory(prefix="xihe-") as scratch:
        jobs = [(file.path, f"{scratch}/{number}") for number, file in enumerate(files)]
        bar = progress_bar(iterable=files, unit="file", desc="Reading")
        with closing(map_in_processes(partial(_read, options.ocr_engine), jobs, options.read_workers)) as readings:
            for file, (_, name), reading in zip(bar, jobs, readings, strict=True):
                (text, problem, notes), overflow = reading or _CRASHED, Path(name)
                for note in notes:
                    log(f"{file.source}: {note}")
                if problem:
                    tally.skipped_files += 1
                    log(f"Skipped {file.source}: {problem}")
                    continue
                tally.files += 1
                if len(text) < options.min_len and not overflow.exists():
                    tally.too_short += 1
                    log(f"Dropped {file.source}: its {len(text)} characters are fewer than --min_len {options.min_len}")
                    continue
                yield file.source, _blocks(text, overflow)


def _read(ocr_engine: str, job: tuple[Path, str]) -> Reading:
    path, overflow = job
    return read_document(path, ocr_engine, Path(overflow))


def _blocks(first: str, overflow: Path) -> Iterator[str]:
    yield first
    if overflow.exists():
        with overflow.open(encoding="utf-8") as rest:
            yield from iter(partial(rest.read, BLOCK), "")
        overflow.unlink()
