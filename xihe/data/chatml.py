"""Xihe's own chat format: how a chat is laid out, and which parts of it are targets."""

import json
from collections.abc import Iterator, Sequence
from enum import Enum
from itertools import groupby
from pathlib import Path
from typing import Any

from xihe.data.records import Chat, Turn

ANSWER_HEADER = "assistant\n"
CHATML_TEMPLATE = Path(__file__).with_name("chatml.jinja").read_text(encoding="utf-8")  # the same, for other engines


class Control(Enum):
    END_OF_TEXT = "<|endoftext|>"
    TURN_START = "<|im_start|>"
    TURN_END = "<|im_end|>"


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


def as_plain_turns(chat: Chat, tools: bool = True, reasoning: bool = True) -> Chat:
    """The chat with its tools, its reasoning, or both, written into the turns' text."""
    turns: list[Turn] = []
    for are_results, run in groupby(chat.turns, key=lambda turn: tools and turn.role == "tool"):
        if are_results:
            turns.append(Turn("user", results_text([turn.content for turn in run])))
            continue
        for turn in run:
            text = answer_text(turn.reasoning * reasoning, turn.content, turn.calls * tools)
            thought, calls = turn.reasoning * (not reasoning), turn.calls * (not tools)
            turns.append(Turn(turn.role, text, thought, calls, turn.context_only))
    if tools and chat.tools:
        system = turns.pop(0).content if turns[0].role == "system" else ""
        turns.insert(0, Turn("system", with_tools(system, chat.tools)))
    return Chat(tuple(turns), () if tools else chat.tools)


def pieces(chat: Chat) -> Iterator[tuple[str | Control, bool]]:
    """Each segment of a chat, and whether it is a target. The loss mask comes from here, not from a search."""
    for turn in as_plain_turns(chat).turns:
        yield Control.TURN_START, False
        if turn.role == "assistant":  # header and answer apart, as in chat, where the header ends the prompt
            yield ANSWER_HEADER, False
            yield turn.content, turn.is_target
        else:
            yield f"{turn.role}\n{turn.content}", False
        yield Control.TURN_END, turn.is_target
        yield "\n", False
