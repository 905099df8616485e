"""A Hugging Face tokenizer with its own chat template. Targets still follow from the turns' structure."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from xihe.base.errors import UserError
from xihe.base.files import fingerprint
from xihe.convert.tokenizer import CHAT_TEMPLATE
from xihe.data.chatml import Encoded
from xihe.data.records import BadRow, Chat, Document, Record, Turn
from xihe.data.tokenizer import BYTE_OF

# Two non-characters, which Unicode keeps out of real text: for a whole answer, and for a character of a typed marker.
_PLACEHOLDER, _TYPED = "\ufdd0", "\ufdd1"


class Rendering(NamedTuple):
    text: str
    masked: str  # the same, but the markers that were typed inside messages are masked
    answers: list[tuple[int, int]]  # where each begins and ends


class TemplateTokenizer:
    def __init__(self, tokenizer: Any, stop_ids: Iterable[int]) -> None:
        self.inner, self.has_template = tokenizer, bool(tokenizer.chat_template)
        self.stop_ids, self.vocab_size = tuple(stop_ids), max(tokenizer.get_vocab().values()) + 1
        self.fingerprint = fingerprint(tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, self.stop_ids)
        self._markers = {
            index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._any_marker = re.compile("|".join(map(re.escape, self._markers.values())) or "(?!)")

    def _apply(self, turns: Iterable[Turn], prompt: bool) -> str:
        messages = [turn._asdict() for turn in turns]
        try:
            return self.inner.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        except TemplateError as error:
            raise BadRow(f"the model's chat template refuses this chat: {error}") from None

    def _mask_markers(self, text: str) -> str:
        return self._any_marker.sub(lambda marker: _TYPED * len(marker[0]), text)

    def _render(self, turns: Sequence[Turn], prompt: bool = False) -> Rendering:
        text = self._apply(turns, prompt)
        turns = [turn._replace(content=self._mask_markers(turn.content)) for turn in turns]
        masked = self._apply(turns, prompt)
        if len(masked) != len(text):
            raise BadRow("the model's chat template acts on a marker that is typed inside a message")
        if prompt:
            return Rendering(text, masked, [])

        # With a placeholder in the place of each answer, the template shows what it puts around them.
        placeholder_turns = [
            turn._replace(content=_PLACEHOLDER) if turn.role == "assistant" else turn for turn in turns
        ]
        first, *following = self._apply(placeholder_turns, prompt).split(_PLACEHOLDER)
        given = [turn.content for turn in turns if turn.role == "assistant"]
        for answers in (given, [answer.strip() for answer in given]):  # many templates trim
            parts, spans, at = [first], [], len(first)
            for answer, after in zip(answers, following, strict=False):
                parts += [answer, after]
                spans.append((at, at + len(answer)))
                at += len(answer) + len(after)
            if "".join(parts) == masked and len(following) == len(answers):
                return Rendering(text, masked, spans)
        raise BadRow("the model's chat template rewrites an answer of this chat, so its targets cannot be found")

    def _as_text(self, text: str) -> list[int]:
        return self.inner.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def _encode(self, rendering: Rendering) -> Encoded:
        """Tokenize the text whole, as the model's makers did. Targets run from an answer's start to its stop token."""
        text, masked, _ = rendering
        whole = self.inner(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        encoded, answers = Encoded([], []), rendering.answers[::-1]

        def add(ids: list[int], is_target: bool) -> None:
            encoded.ids.extend(ids)
            encoded.is_target.extend([is_target] * len(ids))

        for token, (start, end) in zip(whole["input_ids"], whole["offset_mapping"], strict=True):
            begins, ends = answers[-1] if answers else (len(text), len(text))
            if token in self._markers and _TYPED in masked[start:end]:
                add(self._as_text(text[start:end]), end > begins)
            elif start < begins < end and text[start:begins] != " ":  # in a chat, the prompt would end inside this one
                add(self._as_text(text[start:begins]), False)
                add(self._as_text(text[begins:end]), True)
            else:
                add([token], end > begins)
                if end > ends and token in self.stop_ids:
                    answers.pop()
                elif text[max(start, ends) : end].strip():
                    break
        if answers:
            raise UserError("the model's chat template does not end an answer with a stop token, so it cannot be tuned")
        return encoded

    @property
    def _has_its_own_tool_format(self) -> bool:
        return "tool" in str(self.inner.chat_template) and self.inner.chat_template != CHAT_TEMPLATE

    def check(self, record: Record) -> None:
        if not self.has_template:
            raise UserError(
                f"{self.inner.name_or_path} has no chat template. Choose a chat model, such as its Instruct version"
            )
        for part in record.parts:
            if not isinstance(part, Chat):
                raise BadRow("this is a document, but chats are expected here")
            if part.uses_tools and self._has_its_own_tool_format:
                raise BadRow("this chat uses tools, which the model's own template writes in another way than Xihe")
            self._render(part.turns)

    def token_map(self) -> dict[str, int]:
        return self.inner.get_vocab()

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """Vocabularies spell bytes as GPT-2's does, or as SentencePiece does: text, with <0xAB> for a lone byte."""
        byte_level = "ByteLevel" in str(self.inner.backend_tokenizer.decoder)
        added = self.inner.added_tokens_decoder
        table = [b""] * self.vocab_size
        for token, index in self.token_map().items():
            if index in added:
                table[index] = token.encode()
            elif byte_level:
                table[index] = bytes(BYTE_OF[character] for character in token)
            elif lone := re.fullmatch("<0x(..)>", token):
                table[index] = bytes.fromhex(lone[1])
            else:
                table[index] = token.replace("▁", " ").encode()
        return table

    def encode_records(self, records: Sequence[Document | Chat]) -> Iterator[Encoded]:
        return (self._encode(self._render(record.turns)) for record in records if isinstance(record, Chat))

    def chat_prompt(self, turns: Sequence[Turn]) -> list[int]:
        try:
            return self._encode(self._render(turns, prompt=True)).ids
        except BadRow as error:
            raise UserError(str(error)) from None

    def text_prompt(self, text: str) -> list[int]:
        return self.inner.encode(text, split_special_tokens=True, verbose=False) or [self.stop_ids[0]]

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        decoder = DecodeStream(skip_special_tokens=True)  # holds a character back until its last byte
        for token in ids:
            yield "" if token in self.stop_ids else decoder.step(self.inner.backend_tokenizer, token) or ""
