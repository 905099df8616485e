"""Records as tokens and targets. Training and chat both come here, so they cannot disagree."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xihe.data.layouts import Chat, Document, Record, Turn
from xihe.tokenizer import Tokenizer

# The same format for other engines. A test holds it equal to the code below.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# A stretch of a record: text or a control token's id, and whether the model learns to predict it.
Piece = tuple[str | int, bool]


class Encoded(NamedTuple):
    ids: list[int]
    is_target: list[bool]


def _pieces(record: Record, tokenizer: Tokenizer) -> Iterator[Piece]:
    """Targets follow from the record's structure. Nothing searches the tokens for markers."""
    if isinstance(record, Document):
        yield tokenizer.end_of_text, False
        if record.text.strip():
            yield record.text, True
            yield tokenizer.end_of_text, True
        return
    for role, content in record.turns:
        yield tokenizer.turn_start, False
        if role == "assistant":  # header and answer apart, as in chat, where the header ends the prompt
            yield "assistant\n", False
            yield content, True
        else:
            yield f"{role}\n{content}", False
        yield tokenizer.turn_end, role == "assistant"
        yield "\n", False


def encode_records(records: Sequence[Record], tokenizer: Tokenizer) -> Iterator[Encoded]:
    pieces = [list(_pieces(record, tokenizer)) for record in records]
    texts = list({text: None for record in pieces for text, _ in record if isinstance(text, str)})
    tokens = dict(zip(texts, tokenizer.encode_many(texts), strict=True))
    for record in pieces:
        encoded = Encoded([], [])
        for piece, is_target in record:
            ids = tokens[piece] if isinstance(piece, str) else [piece]
            encoded.ids.extend(ids)
            encoded.is_target.extend([is_target] * len(ids))
        yield encoded


def chat_prompt(turns: Sequence[Turn], tokenizer: Tokenizer) -> list[int]:
    """The conversation so far, up to where the next answer begins."""
    (encoded,) = encode_records([Chat(tuple(turns))], tokenizer)
    return [*encoded.ids, tokenizer.turn_start, *tokenizer.encode("assistant\n")]


def text_prompt(text: str, tokenizer: Tokenizer) -> list[int]:
    """The start of a document, to be continued."""
    return [tokenizer.end_of_text, *tokenizer.encode(text)]
