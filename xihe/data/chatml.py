"""How a record is laid out, and which parts of it are targets. Training and chat both come here."""

from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from xihe.data.layouts import Chat, Document

# The same format for other engines. A test holds it equal to the code below.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
ANSWER_HEADER = "assistant\n"


class Control(Enum):
    END_OF_TEXT = "<|endoftext|>"
    TURN_START = "<|im_start|>"
    TURN_END = "<|im_end|>"


class Encoded(NamedTuple):
    ids: list[int]
    is_target: list[bool]


def pieces(record: Document | Chat) -> Iterator[tuple[str | Control, bool]]:
    """Each stretch of a record, and whether the model learns to predict it. Nothing searches tokens for markers."""
    if isinstance(record, Document):
        yield Control.END_OF_TEXT, False
        if record.text.strip():
            yield record.text, True
            yield Control.END_OF_TEXT, True
        return
    for role, content in record.turns:
        yield Control.TURN_START, False
        if role == "assistant":  # header and answer apart, as in chat, where the header ends the prompt
            yield ANSWER_HEADER, False
            yield content, True
        else:
            yield f"{role}\n{content}", False
        yield Control.TURN_END, role == "assistant"
        yield "\n", False
