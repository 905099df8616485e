"""Turn chats into the token files that training reads."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpt_from_scratch.chats import encode_chat, read_chats, segments
from gpt_from_scratch.corpus import Corpus, Split, read_tokenizer, write_corpus
from gpt_from_scratch.flags import DataFlags
from gpt_from_scratch.tokenizer import BOS, UNK, Kind, Tokenizer, train_tokenizer
from xihe.base.cli import run
from xihe.base.errors import UserError
from xihe.base.files import fingerprint
from xihe.base.flags import REQUIRED, option
from xihe.data.records import Chat

MAX_UNKNOWN_FRAC = 0.1


@dataclass(kw_only=True)
class Options(DataFlags):
    output_path: Path = option(REQUIRED, "the folder to write", alias="out_dir")
    max_docs: int | None = option(None, "read only the first N chats", at_least=1)
    tokenizer_type: Kind | None = option(None, "the kind of tokenizer to build (default: char)")
    vocab_size: int | None = option(None, "maximum vocabulary size (default: 8000)", at_least=16)
    tokenizer_in: Path | None = option(None, "reuse this tokenizer.json, as data for an existing checkpoint must")
    seq_len: int = option(192, "the context length that a new model takes by default", at_least=2)
    val_frac: float = option(0.02, "the share of questions held out for validation", at_least=0, below=1)
    assistant_loss_only: bool = option(False, "train on answers and their <eos>, with the rest as context")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tokenizer_in and (self.tokenizer_type or self.vocab_size):
            raise UserError("--tokenizer-in reuses a tokenizer as it is. Leave out --tokenizer-type and --vocab-size")


def split_chats(chats: list[Chat], val_frac: float) -> tuple[list[Chat], list[Chat]]:
    """Training and validation chats. A hash of the opening question decides, so every stage gets the same split.

    A repeated chat was oversampled on purpose, so its question stays in training.
    """
    repeated = {chat.origin for chat, count in Counter(chats).items() if count > 1}
    candidates = {chat.origin for chat in chats} - repeated
    held_out = {question for question in candidates if int(fingerprint(question), 16) < val_frac * 16**16}
    train = [chat for chat in chats if chat.origin not in held_out]
    if not train:
        raise UserError(f"--val-frac {val_frac} leaves none of the {len(chats)} chat(s) to train on. Lower it")
    return train, [chat for chat in chats if chat.origin in held_out]


def encode_split(chats: list[Chat], tokenizer: Tokenizer, assistant_loss_only: bool) -> Split:
    dtype = np.uint16 if len(tokenizer) <= 2**16 else np.uint32
    token_parts, mask_parts = [np.empty(0, dtype)], [np.empty(0, bool)]
    for index in np.random.default_rng(0).permutation(len(chats)):  # neighbours share a window, so mix the files
        ids, is_target = encode_chat(tokenizer, chats[index].turns, assistant_loss_only)
        token_parts.append(np.array(ids, dtype))
        mask_parts.append(np.array(is_target))
    return Split(np.concatenate(token_parts), np.concatenate(mask_parts).astype(np.uint8))


def describe(split: Split, seq_len: int) -> str:
    lengths = np.diff(np.flatnonzero(split.tokens == BOS), append=len(split.tokens))
    return (
        f"{len(lengths):,} chats ({(lengths > seq_len + 1).sum():,} span several windows), {len(split.tokens):,} "
        f"tokens, {split.mask.sum():,} supervised, {(split.tokens == UNK).sum():,} unknown"
    )


def main(options: Options) -> None:
    train_chats, val_chats = split_chats(read_chats(options, options.max_docs), options.val_frac)
    if options.tokenizer_in:
        tokenizer = read_tokenizer(options.tokenizer_in)
    else:
        texts = (text for chat in train_chats for text, _ in segments(chat.turns))
        tokenizer = train_tokenizer(texts, options.vocab_size or 8000, options.tokenizer_type or "char")
    train, val = (encode_split(chats, tokenizer, options.assistant_loss_only) for chats in (train_chats, val_chats))
    if options.tokenizer_in and (unknown := (train.tokens == UNK).mean()) > MAX_UNKNOWN_FRAC:
        raise UserError(
            f"{options.tokenizer_in} does not know {unknown:.0%} of this text, so answers would hold <unk>. "
            "Build the first tokenizer on text that covers it"
        )
    write_corpus(options.output_path, Corpus(tokenizer, train, val, options.seq_len))
    print(f"vocabulary: {len(tokenizer):,} tokens")
    print(f"train: {describe(train, options.seq_len)}")
    print(f"val: {describe(val, options.seq_len)}")


if __name__ == "__main__":
    run(main, Options)
