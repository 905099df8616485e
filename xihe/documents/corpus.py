"""From files and folders to de-duplicated chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from xihe.base.console import log, progress_bar
from xihe.base.errors import UserError
from xihe.documents.chunking import split_text
from xihe.documents.find import find_documents
from xihe.documents.formats import SUFFIXES, Reading, read_document
from xihe.documents.options import DocumentOptions
from xihe.documents.workers import map_in_processes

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
    from xihe.documents.duplicates import Duplicates  # here, so that a script loads without the optional libraries

    tally = tally or Tally()
    files = find_documents(paths, ignore)
    duplicates = Duplicates(near=not options.keep_near_duplicates)
    read = partial(read_document, ocr_engine=options.ocr_engine)
    readings = map_in_processes(read, [file.path for file in files], options.read_workers)
    for file, reading in zip(progress_bar(iterable=files, unit="file", desc="Reading"), readings, strict=True):
        text, problem, notes = reading or _CRASHED
        for note in notes:
            log(f"{file.source}: {note}")
        if problem:
            tally.skipped_files += 1
            log(f"Skipped {file.source}: {problem}")
            continue
        tally.files += 1
        if len(text) < options.min_len:
            tally.too_short += 1
            log(f"Dropped {file.source}: its {len(text)} characters are fewer than --min_len {options.min_len}")
            continue
        for piece in split_text(text, options.chunk_size, options.min_len):
            match duplicates.check(piece):
                case "exact":
                    tally.exact_duplicates += 1
                case "near":
                    tally.near_duplicates += 1
                case None:
                    tally.chunks += 1
                    yield Chunk(piece, file.source)
    if not tally.chunks:
        raise UserError(f"no usable text in {', '.join(map(str, paths))}. These types are read: {' '.join(SUFFIXES)}")
