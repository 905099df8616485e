"""Turn your documents (txt, Markdown, HTML, EPUB, PDF, Word, PowerPoint, images) into text for pretraining."""

import json
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from xihe.base.cli import run
from xihe.base.errors import UserError
from xihe.base.files import replacing_write
from xihe.base.flags import REQUIRED, option
from xihe.data.formats import read_rows
from xihe.data.tokenizer import Tokenizer
from xihe.documents.corpus import DocumentOptions, Tally, read_chunks
from xihe.documents.formats import SUFFIXES


@dataclass(kw_only=True)
class Options(DocumentOptions):
    data_path: list[str] = option(REQUIRED, "folders of documents, or single files", positional=True, alias="input_dir")
    output_path: Path = option(Path("data/pretrain_custom.jsonl"), "the .jsonl file to write")
    tokenizer_path: Path | None = option(None, "counts the tokens: a tokenizer.json or its folder (default: built in)")


def is_chunk(row: Any) -> bool:
    return isinstance(row, dict) and list(row) == ["text", "source"] and str(row["source"]).lower().endswith(SUFFIXES)


def main(options: Options) -> Path:
    path = options.output_path.expanduser()
    if path.suffix.lower() != ".jsonl" or path.is_dir():
        raise UserError(f"--output_path must name a .jsonl file, not {path}")
    if path.exists() and not all(is_chunk(row.value) for row in read_rows(path)):
        raise UserError(f"{path} holds rows that this command did not write. Choose another --output_path")
    tokenizer = Tokenizer.load(options.tokenizer_path)
    tally, tokens = Tally(), 0
    chunks = read_chunks(options.data_path, options, tally, ignore=path)
    first = next(chunks)  # a run that finds nothing must not leave even a folder behind
    with replacing_write(path) as file:
        for chunk in chain([first], chunks):
            tokens += len(tokenizer.encode(chunk.text))
            file.write(json.dumps(chunk._asdict(), ensure_ascii=False).encode() + b"\n")
    print(f"Files: {tally.files:,} read, {tally.skipped_files:,} skipped")
    print(
        f"Dropped: {tally.too_short:,} too short, {tally.exact_duplicates:,} exact duplicates,",
        f"{tally.near_duplicates:,} near duplicates",
    )
    print(f"Wrote {tally.chunks:,} chunks, {tokens:,} tokens, to {path}")
    return path


if __name__ == "__main__":
    run(main, Options)
