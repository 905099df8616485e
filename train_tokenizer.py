"""Train a byte-level BPE tokenizer on your own text."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from xihe.base.cli import run
from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.base.flags import option
from xihe.convert.tokenizer import write_tokenizer
from xihe.data.options import DataOptions
from xihe.data.reader import Skipped, read_records
from xihe.data.tokenizer import CONTROL_TOKENS, Tokenizer
from xihe.data.values import as_text, named

# The split that llama.cpp knows as "qwen2", so that it gives our ids without a patch.
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = [*CONTROL_TOKENS, *(f"<|reserved_{number}|>" for number in range(7))]
# Single tokens, but not special ones: servers strip special tokens before their parsers look for these.
MARKUP = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]


@dataclass(kw_only=True)
class Options(DataOptions):
    output_path: Path = option(Path("out/tokenizer"), "folder to write, for --tokenizer_path", alias="output_dir")
    vocab_size: int = option(6400, "tokens in all", at_least=256 + len(SPECIAL) + len(MARKUP), at_most=1_000_000)


def strings_in(value: Any) -> list[str]:
    """A document's text, or every string of any other row: a vocabulary does not care who said what."""
    if isinstance(value, dict):
        row = named(value)
        row.get("source")  # where a document came from is no text to learn from, and none that is lost
        value = row.get("text") or [row[key] for key in row]
    if isinstance(value, list):
        return [text for item in value for text in strings_in(item)]
    return [as_text(value, "a value")] if isinstance(value, str) else []


def read_texts(files: list[Path], options: DataOptions) -> Iterator[str]:
    for path in files:
        skipped = Skipped()
        for texts in read_records(path, strings_in, skipped if options.skip_bad_rows else None, fields=options.fields):
            yield from texts
        skipped.report(path)


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    split = pre_tokenizers.Split(tokenizers.Regex(SPLIT), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe = tokenizers.Tokenizer(models.BPE())
    bpe.decoder = decoders.ByteLevel()
    # Learn no merge that goes on past a newline. Then "assistant\n" + answer gives the same tokens
    # joined (as a chat template has it) or apart (as training does), even if the answer opens with a newline.
    bpe.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.Split("\n", "merged_with_previous"), to_bytes])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(MARKUP),
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(texts, trainer)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    bpe.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in MARKUP])
    return Tokenizer(bpe.to_str())


def main(options: Options) -> Path:
    if (options.output_path / "tokenizer.json").exists():
        raise UserError(f"{options.output_path} already holds a tokenizer. Choose another --output_path, or remove it")
    files = options.find_files(options.data_path)
    log(f"Learning {options.vocab_size:,} tokens from {len(files)} file(s)")
    tokenizer = train_bpe(read_texts(files, options), options.vocab_size)
    if tokenizer.vocab_size < options.vocab_size:
        raise UserError(f"this text yields only {tokenizer.vocab_size:,} tokens. Add text, or lower --vocab_size")
    write_tokenizer(tokenizer, options.output_path)
    print(f"Wrote {tokenizer.vocab_size:,} tokens to {options.output_path}")
    return options.output_path


if __name__ == "__main__":
    run(main, Options)
