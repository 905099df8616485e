"""How a record is laid out, and which parts of it are targets. Training and chat both come here."""

import json
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

from xihe.data.records import Chat, Document

ANSWER_HEADER = "assistant\n"


class Control(Enum):
    END_OF_TEXT = "<|endoftext|>"
    TURN_START = "<|im_start|>"
    TURN_END = "<|im_end|>"


class Encoded(NamedTuple):
    ids: list[int]
    is_target: list[bool]


def with_tools(system: str, tools: Sequence[dict[str, Any]]) -> str:
    listed = "".join(f"{json.dumps(tool, ensure_ascii=False)}\n" for tool in tools)
    how = 'Call one as <tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>'
    return "\n\n".join(filter(None, [system, f"<tools>\n{listed}</tools>\n{how}"]))


def answer_text(reasoning: str, text: str, calls: Sequence[dict[str, Any]]) -> str:
    """The Hermes form, which vLLM's `hermes` tool parser reads."""
    thought = f"<think>\n{reasoning.strip()}\n</think>\n\n" if reasoning.strip() else ""
    tagged = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls]
    return thought + "\n".join(filter(None, [text, *tagged]))


def results_text(results: Sequence[str]) -> str:
    """Tools' results come back in one user turn, so they are never targets."""
    return "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)


def pieces(record: Document | Chat) -> Iterator[tuple[str | Control, bool]]:
    """Each segment of a record, and whether it is a target. The loss mask comes from here, not from a search."""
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
