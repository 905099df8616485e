"""A request's tools, and the grammars for an answer that may call them but need not."""

import json
from typing import Any, Literal

from pydantic import BaseModel

from xihe.inference.grammar import tool_call_grammar
from xihe.serving.answers import BARE_CALL, CALL, END_CALL, END_THINK, THINK


class Function(BaseModel):
    name: str
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


def name_of(tool: dict[str, Any]) -> str:
    return tool["function"]["name"]


def is_strict(tool: dict[str, Any]) -> bool:
    return bool(Tool.model_validate(tool).function.strict)


def _call_rules(tools: list[dict[str, Any]], tagged: bool, several: bool) -> str:
    """`calls` is a whole answer of them, and `call` the JSON of one. Only a strict tool is held to its schema."""
    held = [tool if is_strict(tool) else {"name": name_of(tool), "parameters": {"type": "object"}} for tool in tools]
    return "calls:" + tool_call_grammar(held, tagged, several).removeprefix("start:")


def calls_or(content: str, tools: list[dict[str, Any]], tagged: bool, several: bool) -> str:
    """Calls, or else a text in the grammar `content`."""
    return f"start: calls | {content.removeprefix('start:')}\n{_call_rules(tools, tagged, several)}"


def text_or_calls(tools: list[dict[str, Any]], tagged: bool, several: bool) -> str:
    """Any text, until it opens a call. A tag that the model only mentions in its reasoning opens none."""
    if not tagged:
        rules = f"start: calls | WORDS\nWORDS: ANY & ~(ANY {json.dumps(BARE_CALL)} ANY)"
    else:
        rest = rf'"\n" call "\n{END_CALL}"'
        more = rf'("\n{CALL}" {rest})*' * several
        rules = rf"""start: ANY | opening {rest} {more}
opening[lazy]: (ANY & ~OPEN_THOUGHT) "{CALL}"
OPEN_THOUGHT: /\s*/ "{THINK}" (ANY & ~(ANY "{END_THINK}" ANY))"""
    return f"{rules}\nANY: /(?s:.*)/\n{_call_rules(tools, tagged, several)}"
