"""A byte-level BPE tokenizer in which control tokens come from code alone, never from typed text."""

import codecs
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

import tokenizers

from xihe import ROOT
from xihe.base.errors import UserError
from xihe.base.files import fingerprint
from xihe.data.chatml import ANSWER_HEADER, Control, Encoded, pieces
from xihe.data.records import Chat, Document, Record, Turn

END_OF_TEXT, TURN_START, TURN_END = CONTROL_TOKENS = tuple(control.value for control in Control)
BUILT_IN = ROOT / "model"

# The vocabulary spells bytes as characters: printable ones as themselves, the rest from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class AnyTokenizer(Protocol):
    """What data loading and chat need: this file's Tokenizer, or a Hugging Face model's with its own template."""

    fingerprint: str
    vocab_size: int
    stop_ids: tuple[int, ...]

    @property
    def token_bytes(self) -> list[bytes]: ...
    def token_map(self) -> dict[str, int]: ...

    def check(self, record: Record) -> None:
        """Raise BadRow for a record that cannot be encoded faithfully."""

    def encode_records(self, records: Sequence[Document | Chat]) -> Iterator[Encoded]: ...
    def chat_prompt(self, turns: Sequence[Turn]) -> list[int]: ...
    def text_prompt(self, text: str) -> list[int]: ...
    def stream(self, ids: Iterable[int]) -> Iterator[str]: ...


class Tokenizer:
    def __init__(self, definition: str) -> None:
        """`definition` is the text of a tokenizer.json."""
        self.definition = definition
        self.fingerprint = fingerprint(json.loads(definition))
        self._bpe = tokenizers.Tokenizer.from_str(definition)
        self._bpe.encode_special_tokens = True  # a typed "<|im_end|>" is split like any other text
        self._bpe.no_truncation()
        self._bpe.no_padding()
        if not isinstance(self._bpe.decoder, tokenizers.decoders.ByteLevel):
            raise ValueError("it is not a byte-level BPE tokenizer")
        self._added = self._bpe.get_added_tokens_decoder()
        special = {token.content: index for index, token in self._added.items() if token.special}
        if missing := [token for token in CONTROL_TOKENS if token not in special]:
            raise ValueError(f"it lacks the special tokens {', '.join(missing)}")
        self._control = {control: special[control.value] for control in Control}
        self.end_of_text: int = special[END_OF_TEXT]
        self.turn_start: int = special[TURN_START]
        self.turn_end: int = special[TURN_END]
        self.stop_ids: tuple[int, ...] = (self.turn_end, self.end_of_text)
        self.vocab_size: int = self._bpe.get_vocab_size()

    @classmethod
    def load(cls, path: Path | None = None) -> "Tokenizer":
        """Read a tokenizer.json, or the one in a folder. The default is the built-in tokenizer."""
        path = path or BUILT_IN
        file = path / "tokenizer.json" if path.is_dir() else path
        try:
            return cls(file.read_text(encoding="utf-8-sig"))
        except Exception as error:  # `tokenizers` raises nothing more exact
            raise UserError(f"{file} cannot be used as a tokenizer: {error}") from None

    def encode(self, text: str) -> list[int]:
        return self._bpe.encode(text, add_special_tokens=False).ids

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        """Encode on all cores."""
        return [encoding.ids for encoding in self._bpe.encode_batch_fast(texts, add_special_tokens=False)]

    def check(self, record: Record) -> None:
        """ChatML can lay out every record."""

    def encode_records(self, records: Sequence[Document | Chat]) -> Iterator[Encoded]:
        laid_out = [list(pieces(record)) for record in records]
        texts = list({piece: None for record in laid_out for piece, _ in record if isinstance(piece, str)})
        tokens = dict(zip(texts, self.encode_many(texts), strict=True))
        for record in laid_out:
            encoded = Encoded([], [])
            for piece, is_target in record:
                ids = tokens[piece] if isinstance(piece, str) else [self._control[piece]]
                encoded.ids.extend(ids)
                encoded.is_target.extend([is_target] * len(ids))
            yield encoded

    def chat_prompt(self, turns: Sequence[Turn]) -> list[int]:
        """The conversation so far, up to where the next answer begins."""
        (encoded,) = self.encode_records([Chat(tuple(turns))])
        return [*encoded.ids, self.turn_start, *self.encode(ANSWER_HEADER)]

    def text_prompt(self, text: str) -> list[int]:
        """The start of a document, to be continued."""
        return [self.end_of_text, *self.encode(text)]

    def token_map(self) -> dict[str, int]:
        return self._bpe.get_vocab()

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The text that each token stands for. Control tokens stand for none."""
        table = [b""] * self.vocab_size
        for token, index in self.token_map().items():
            if index not in self._added:
                table[index] = bytes(BYTE_OF[character] for character in token)
            elif not self._added[index].special:
                table[index] = token.encode()
        return table

    def stream(self, ids: Iterable[int], show_control: bool = False) -> Iterator[str]:
        """Yield each token's text. A character comes with its last byte; bytes that make none are dropped."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        for index in ids:
            data = self.token_bytes[index]
            yield self._added[index].content if show_control and not data else decoder.decode(data)

    def decode(self, ids: Iterable[int], show_control: bool = False) -> str:
        return "".join(self.stream(ids, show_control))
