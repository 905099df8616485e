"""A prepared data folder: {train,val}.bin, {train,val}_mask.bin, tokenizer.json and meta.json."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpt_from_scratch.storage import check_version, explain_read_errors, lock_folder
from gpt_from_scratch.tokenizer import VERSION as TOKENIZER_VERSION
from gpt_from_scratch.tokenizer import Tokenizer
from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.base.files import atomic_group, file_fingerprint, fingerprint, read_json

VERSION = 1


class Split(NamedTuple):
    tokens: np.ndarray  # chat after chat; uint16, or uint32 for a larger vocabulary
    mask: np.ndarray  # uint8; 1 where that token is to be predicted


@dataclass
class Corpus:
    tokenizer: Tokenizer
    train: Split
    val: Split
    seq_len: int
    fingerprint: str = ""  # of the stored files


def write_corpus(folder: Path, corpus: Corpus) -> None:
    """meta.json comes last, with a fingerprint of each other file, so a folder left half written is noticed."""
    files = {"tokenizer.json": json.dumps(corpus.tokenizer.to_json(), ensure_ascii=False).encode()}
    for name, split in (("train", corpus.train), ("val", corpus.val)):
        files |= {f"{name}.bin": split.tokens.tobytes(), f"{name}_mask.bin": split.mask.tobytes()}
    with lock_folder(folder), atomic_group(folder) as drafts:
        for name, content in files.items():
            with drafts.open(folder / name) as file:
                file.write(content)
        meta = {
            "version": VERSION,
            "dtype": corpus.train.tokens.dtype.name,
            "vocab_size": len(corpus.tokenizer),
            "seq_len": corpus.seq_len,
            "train_tokens": len(corpus.train.tokens),
            "val_tokens": len(corpus.val.tokens),
            "files": {name: file_fingerprint(drafts.written[folder / name]) for name in files},
        }
        with drafts.open(folder / "meta.json") as file:
            file.write(json.dumps(meta, indent=2).encode())
        for path in drafts.written:
            drafts.keep_if_different(path)
    for path, kept in drafts.moves.items():
        log(f"Moved the earlier {path} to {kept}")


def read_corpus(folder: Path) -> Corpus:
    with explain_read_errors(folder / "meta.json", "prepare_data"):
        meta = read_json(folder / "meta.json")
        check_version(meta, VERSION, folder / "meta.json")
        for name, expected in meta["files"].items():
            if not (folder / name).is_file() or file_fingerprint(folder / name) != expected:
                raise UserError(f"{folder / name} is missing or has changed since it was prepared. Prepare it again")
        train, val = (
            Split(np.fromfile(folder / f"{name}.bin", meta["dtype"]), np.fromfile(folder / f"{name}_mask.bin", "uint8"))
            for name in ("train", "val")
        )
        tokenizer = read_tokenizer(folder / "tokenizer.json")
        return Corpus(tokenizer, train, val, meta["seq_len"], fingerprint(meta["files"]))


def read_tokenizer(path: Path) -> Tokenizer:
    with explain_read_errors(path, "prepare_data"):
        stored = read_json(path)
        tokenizer = Tokenizer.from_json(stored)  # first, so that another library's file is named as such
        check_version(stored, TOKENIZER_VERSION, path)
        return tokenizer
