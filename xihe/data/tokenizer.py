"""The one tokenizer, with its chat format and stop ids. Control tokens come from code alone, never from typed text."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from xihe import ROOT
from xihe.base.errors import UserError
from xihe.base.files import fingerprint
from xihe.data.chatml import ANSWER_HEADER, CHATML_TEMPLATE, Control, pieces
from xihe.data.records import BadRow, Chat, Document, Pair, Record, Turn
from xihe.data.template import STAND_IN, ChatTemplate, Rendering, Variables

END_OF_TEXT, TURN_START, TURN_END = CONTROL_TOKENS = tuple(control.value for control in Control)
BUILT_IN = ROOT / "model"

# The vocabulary spells bytes as characters: printable ones as themselves, the rest from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Encoded(NamedTuple):
    ids: list[int]
    is_target: list[bool]
    untrained_answers: int = 0  # those that a template does not keep whole


@dataclass(frozen=True, kw_only=True)
class RenderedChat(Chat):
    """A chat with what the model's template made of it, which takes longer than tokenizing does."""

    rendering: Rendering


@dataclass(frozen=True)
class ChatFormat:
    """What a pretrained model has in the place of Xihe's ChatML. It is stored in the model's config."""

    template: str  # Jinja
    named_tokens: dict[str, str]  # such as eos_token
    stop_ids: list[int]
    end_of_text: int  # closes a document
    opening: list[int]  # opens a text: the BOS token, for a model that has one
    training_day: str | None = None  # for a template that writes the date, so that a resumed run has the same tokens


class Tokenizer:
    def __init__(self, definition: str, chat_format: ChatFormat | None = None) -> None:
        """`definition` is the text of a tokenizer.json. With no `chat_format`, chats are laid out in ChatML."""
        self.definition, self.chat_format = definition, chat_format
        self._bpe = self._backend()
        self._bpe.encode_special_tokens = True  # a typed "<|im_end|>" is split like any other text
        self._added = self._bpe.get_added_tokens_decoder()
        self.special = {token.content: index for index, token in self._added.items() if token.special}
        self.vocab_size: int = max([self._bpe.get_vocab_size(False) - 1, *self._added]) + 1
        self.is_byte_level = "ByteLevel" in str(self._bpe.decoder)  # otherwise it is spelled as SentencePiece's
        if chat_format is None:
            if not self.is_byte_level:
                raise ValueError("it is not a byte-level BPE tokenizer")
            if missing := [token for token in CONTROL_TOKENS if token not in self.special]:
                raise ValueError(f"it lacks the special tokens {', '.join(missing)}")
            end, named = self.special[END_OF_TEXT], {"eos_token": TURN_END, "pad_token": END_OF_TEXT}
            chat_format = ChatFormat(CHATML_TEMPLATE, named, [self.special[TURN_END], end], end, opening=[end])
        self.format = chat_format  # as other engines are told it
        self.stop_ids, self.end_of_text = tuple(chat_format.stop_ids), chat_format.end_of_text
        stops = [self.token(index) for index in self.stop_ids]
        self.template = ChatTemplate(chat_format.template, chat_format.named_tokens, self.special, stops)

    def _backend(self) -> Any:
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def fingerprint(self) -> str:
        """Without the training day: a model that is imported again is the same model, and keeps its first day."""
        own = [asdict(replace(self.chat_format, training_day=None))] if self.chat_format else []
        return fingerprint(json.loads(self.definition), *own)

    @classmethod
    def load(cls, path: Path | None = None, chat_format: ChatFormat | None = None) -> "Tokenizer":
        """Read a tokenizer.json, or the one in a folder. The default is the built-in tokenizer."""
        path = path or BUILT_IN
        file = path / "tokenizer.json" if path.is_dir() else path
        try:
            return cls(file.read_text(encoding="utf-8-sig"), chat_format)
        except Exception as error:  # `tokenizers` raises nothing more exact
            raise UserError(f"{file} cannot be used as a tokenizer: {error}") from None

    # From text to tokens

    def encode(self, text: str) -> list[int]:
        return self._bpe.encode(text, add_special_tokens=False).ids

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        """Encode on all cores."""
        return [encoding.ids for encoding in self._bpe.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_continuation(self, text: str) -> list[int]:
        """For text that follows other text. SentencePiece's `encode` would put a space before it."""
        if self.is_byte_level:
            return self.encode(text)
        return [token.id for token in self._bpe.model.tokenize(text.replace(" ", "▁"))]

    def text_prompt(self, text: str) -> list[int]:
        """The start of a document, to be continued."""
        return [*self.format.opening, *self.encode(text)] or [self.end_of_text]

    def chat_prompt(
        self, turns: Sequence[Turn], tools: Sequence[dict[str, Any]] = (), variables: Variables = None
    ) -> list[int]:
        """The conversation so far, up to where the next answer begins. ChatML has no use for `variables`."""
        chat = Chat(tuple(turns), tuple(tools))
        if self.chat_format is None:
            (encoded,) = self._encode_chatml([chat])
            return [*encoded.ids, self.special[TURN_START], *self.encode(ANSWER_HEADER)]
        try:
            (encoded,) = self._encode_renderings([self.template.render(chat, prompt=True, variables=variables)])
        except BadRow as error:
            raise UserError(str(error)) from None
        return encoded.ids

    def check(self, record: Record) -> Record:
        """Raise BadRow for a record that cannot be encoded faithfully. ChatML can lay out all.

        Give `encode_records` the record that this returns, and the template is not run a second time.
        """
        if self.chat_format is None or isinstance(record, Document):
            return record
        chats = [RenderedChat(chat.turns, chat.tools, rendering=self._render(chat)) for chat in record.parts]
        return Pair(*chats) if isinstance(record, Pair) else chats[0]

    def encode_records(self, records: Sequence[Document | Chat]) -> Iterator[Encoded]:
        chats = [record for record in records if isinstance(record, Chat)]
        texts = iter(self.encode_many([record.text for record in records if isinstance(record, Document)]))
        encoded_chats = self._encode_by_template(chats) if self.chat_format else self._encode_chatml(chats)
        opening = self.format.opening or [self.end_of_text]  # so that a document's first token is a target too
        for record in records:
            if isinstance(record, Chat):
                yield next(encoded_chats)
            else:
                targets = [*next(texts), self.end_of_text] * bool(record.text.strip())
                yield Encoded(opening + targets, [False] * len(opening) + [True] * len(targets))

    def _encode_chatml(self, chats: Sequence[Chat]) -> Iterator[Encoded]:
        laid_out = [list(pieces(chat)) for chat in chats]
        texts = list({piece: None for chat in laid_out for piece, _ in chat if isinstance(piece, str)})
        tokens = dict(zip(texts, self.encode_many(texts), strict=True))
        for chat in laid_out:
            yield _join((tokens[p] if isinstance(p, str) else [self.special[p.value]], wanted) for p, wanted in chat)

    def _render(self, chat: Chat) -> Rendering:
        if reason := self.template.why_not_trainable:
            raise UserError(
                f"the model's chat template {reason}, so it cannot be tuned on chats.\n"
                "import_model.py --no-chat gives the model a plain format that can"
            )
        day = self.format.training_day
        return self.template.render(chat, day=date.fromisoformat(day) if day else None)

    def _encode_by_template(self, chats: Sequence[Chat]) -> Iterator[Encoded]:
        renderings = [chat.rendering if isinstance(chat, RenderedChat) else self._render(chat) for chat in chats]
        for chat, rendering, encoded in zip(chats, renderings, self._encode_renderings(renderings), strict=True):
            answers = sum(turn.is_target for turn in chat.turns)
            yield encoded._replace(untrained_answers=answers - len(rendering.answers))

    @cached_property
    def _bpe_with_control(self) -> Any:
        return self._backend()

    @cached_property
    def _bpe_with_stand_ins(self) -> tuple[Any, dict[int, int]]:
        """It reads control tokens as text, and has a stand-in for each. Also the id that each stand-in's means."""
        backend, meaning = self._backend(), {}
        backend.encode_special_tokens = True
        for token, index in self.special.items():
            sides = {side: getattr(self._added[index], side) for side in ("lstrip", "rstrip")}
            backend.add_tokens([tokenizers.AddedToken(STAND_IN + token[1:], normalized=False, **sides)])
            meaning[backend.token_to_id(STAND_IN + token[1:])] = index
        return backend, meaning

    def _encode_renderings(self, renderings: Sequence[Rendering]) -> Iterator[Encoded]:
        """Each text is tokenized whole, as the model's makers did."""
        wholes = self._bpe_with_control.encode_batch([one.text for one in renderings], add_special_tokens=False)
        for rendering, whole in zip(renderings, wholes, strict=True):
            meaning: dict[int, int] = {}
            if rendering.with_stand_ins:
                backend, meaning = self._bpe_with_stand_ins
                whole = backend.encode(rendering.with_stand_ins, add_special_tokens=False)
            yield _join(self._marked(rendering, [meaning.get(token, token) for token in whole.ids], whole.offsets))

    def _marked(self, rendering: Rendering, ids: list[int], offsets: Any) -> Iterator[tuple[list[int], bool]]:
        text, answers, split_until = rendering.text, rendering.answers[::-1], 0
        for token, (start, end) in zip(ids, offsets, strict=True):
            while answers and start >= answers[-1][1]:
                answers.pop()
            begins = answers[-1][0] if answers else len(text)
            if start < begins < end and text[start:begins] != " ":  # in a chat, the prompt would end inside this one
                yield self.encode_continuation(text[start:begins]), False
                yield self.encode_continuation(text[begins:end]), True
                split_until = end
            elif end > split_until:  # or else it is a further byte of a character that was just encoded
                yield [token], end > begins

    # From tokens to text

    def token(self, index: int) -> str:
        """As the vocabulary spells it."""
        return self._bpe.id_to_token(index)

    def token_map(self) -> dict[str, int]:
        return self._bpe.get_vocab()

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The text that each token stands for. Control tokens stand for none."""
        table = [b""] * self.vocab_size
        for token, index in self.token_map().items():
            if index in self._added:
                table[index] = b"" if self._added[index].special or index in self.stop_ids else token.encode()
            elif self.is_byte_level:
                table[index] = bytes(BYTE_OF[character] for character in token)
            elif lone := re.fullmatch("<0x(..)>", token):
                table[index] = bytes.fromhex(lone[1])
            else:
                table[index] = token.replace("▁", " ").encode()
        return table

    def stream(self, ids: Iterable[int], show_control: bool = False) -> Iterator[str]:
        """Yield each token's text. A character comes with its last byte; bytes that make none are dropped."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        for index in ids:
            data = self.token_bytes[index]
            yield self.token(index) if show_control and not data else decoder.decode(data)

    def decode(self, ids: Iterable[int], show_control: bool = False) -> str:
        return "".join(self.stream(ids, show_control))


def _join(segments: Iterable[tuple[list[int], bool]]) -> Encoded:
    encoded = Encoded([], [])
    for ids, is_target in segments:
        encoded.ids.extend(ids)
        encoded.is_target.extend([is_target] * len(ids))
    return encoded
