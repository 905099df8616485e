"""Text to token ids and back, by characters or by subwords."""

import re
import string
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

from xihe.base.errors import UserError

Kind: TypeAlias = Literal["char", "subword"]

SPECIAL_TOKENS = ("<pad>", "<unk>", "<bos>", "<eos>")
PAD, UNK, BOS, EOS = range(4)
VERSION = 1
MAX_PIECE_LENGTH = 6
PIECE_SAMPLE_CHARS = 2_000_000  # the characters from which pieces are counted; more would only cost memory


class Tokenizer:
    """Greedy longest-match tokenization. A character tokenizer is one whose pieces all have length 1."""

    def __init__(self, pieces: list[str]) -> None:
        self.tokens = [*SPECIAL_TOKENS, *pieces]
        # The special tokens are left out, so that "<eos>" in a message is plain text.
        self._ids = {piece: index for index, piece in enumerate(pieces, start=len(SPECIAL_TOKENS))}
        self._longest = max(map(len, pieces))

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, text: str) -> list[int]:
        ids, start = [], 0
        while start < len(text):
            piece = text[start : start + self._longest]
            while len(piece) > 1 and piece not in self._ids:
                piece = piece[:-1]
            ids.append(self._ids.get(piece, UNK))
            start += len(piece)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.tokens[index] for index in ids)

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, "tokens": self.tokens}

    @classmethod
    def from_json(cls, stored: Any) -> "Tokenizer":
        return cls(stored["tokens"][len(SPECIAL_TOKENS) :])


def train_tokenizer(texts: Iterable[str], vocab_size: int, kind: Kind) -> Tokenizer:
    """Take the commonest characters. For subwords, fill the vocabulary with the pieces that save the most tokens."""
    characters: Counter[str] = Counter()
    pieces: Counter[str] = Counter()
    read = 0
    for text in texts:
        characters.update(text)
        if kind == "subword" and read < PIECE_SAMPLE_CHARS:
            pieces.update(_word_pieces(text[: PIECE_SAMPLE_CHARS - read]))
        read += len(text)
    characters.update(string.digits)  # later stages teach sums, whatever this text holds
    common = [character for character, _ in characters.most_common()]
    repeated = [piece for piece, count in pieces.items() if count > 1]
    repeated.sort(key=lambda piece: pieces[piece] * (len(piece) - 1), reverse=True)
    if kind == "subword" and len(common) >= vocab_size - len(SPECIAL_TOKENS):
        raise UserError(f"the text's {len(common):,} characters leave no room for subwords. Raise --vocab-size")
    return Tokenizer([*common, *repeated][: vocab_size - len(SPECIAL_TOKENS)])


def _word_pieces(text: str) -> Iterable[str]:
    """Every run of 2 to MAX_PIECE_LENGTH characters within a word. Digits and punctuation stay single."""
    for word in re.findall(r" ?[^\W\d_]+", text):
        for length in range(2, MAX_PIECE_LENGTH + 1):
            yield from (word[start : start + length] for start in range(len(word) - length + 1))
