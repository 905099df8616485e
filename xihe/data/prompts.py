"""Questions to put to a model, from any file that holds them, with or without answers."""

from typing import Any

from xihe.data.layouts import parse_record
from xihe.data.records import BadRow, Chat, Document, Turn
from xihe.data.values import named

PROMPT_LAYOUTS = [("prompt",), ("question",), ("instruction",), ("query",), ("问题",)]


def parse_prompts(value: Any, by_line: bool) -> list[Chat]:
    """A chat or a pair up to its last answer, which may be missing. Or a text, or each of its lines."""
    try:
        record = parse_record(value)
    except BadRow as error:
        try:
            record = parse_record(named(value) | {"answer": "to come"})
        except BadRow:
            raise error from None
    if isinstance(record, Document):
        texts = map(str.strip, record.text.splitlines()) if by_line else [record.text]
        return [Chat((Turn("user", text),)) for text in texts if text.strip()]
    turns = record.parts[0].turns
    return [
        Chat(turns[: max(at for at, turn in enumerate(turns) if turn.role == "assistant")], record.parts[0].uses_tools)
    ]
