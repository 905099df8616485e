"""A list of messages, in any of the common forms, as a Chat."""

import json
from itertools import pairwise
from typing import Any

from xihe.data.records import BadRow, Chat, EmptyText, Role, Turn
from xihe.data.values import as_json, as_text, named

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_MEDIA = ("images", "image", "videos", "audios")


def is_message(value: Any) -> bool:
    """Whether an object is a turn of a chat, and not data that happens to have a key such as "from"."""
    fields = named(value)
    role = str(fields.get("role", fields.get("from"))).strip().lower()
    has_role = "role" in fields or role in _ROLES  # an unknown "role" is refused by name, not trained on as JSON
    return has_role and any(key in fields for key in ("content", "value", "tool_calls", "function_call"))


def are_messages(value: Any) -> bool:
    """Whether this is a message or a list of them, with roles or without, and not data to be taken as JSON text."""
    if not isinstance(value, list):
        return isinstance(value, dict) and is_message(value)
    if not value or not all(isinstance(item, dict) for item in value):
        return False
    return any(map(is_message, value)) or all(named(item).keys() in ({"content"}, {"value"}) for item in value)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    for entry in _as_list(as_json(value, "a tool call")):
        call = named(named(entry, "a tool call").get("function", entry), "a tool call")
        arguments = as_json(call.get("arguments") or call.get("parameters") or {}, "arguments")
        if not isinstance(arguments, dict):
            raise BadRow('a tool call\'s "arguments" must be a JSON object')
        calls.append({"name": as_text(call.get("name"), "name"), "arguments": arguments})
    return calls


def reasoning_of(fields: dict[str, Any]) -> str:
    return next((as_text(fields[key], key) for key in _REASONING if fields.get(key)), "")


def _message(role_name: str, fields: dict[str, Any]) -> Turn:
    role = _ROLES.get(role_name.strip().lower())
    if role is None:
        raise BadRow(f"the role {role_name!r} is not supported. Roles are: {', '.join(_ROLES)}")
    if str(fields.get("weight")) in ("0", "0.0"):
        raise BadRow('the answer is marked as not to be learned ("weight": 0)')
    content = fields.get("content", fields.get("value", ""))
    if role_name.strip().lower() == "function_call":
        content = [{"type": "tool_call", "value": content}]
    elif role == "tool" and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(as_json(content, "content"), ensure_ascii=False)  # a result given as data

    texts, thoughts = [], [reasoning_of(fields)]
    calls = [call for key in ("tool_calls", "function_call") if fields.get(key) for call in _calls(fields[key])]
    for part in content if isinstance(content, list) else [{"text": as_text(content, "content")}]:
        part = named(part, "a part of a message")
        kind = part.get("type", "text")
        value = next((part[key] for key in ("text", "value", "content", "thinking") if key in part), None)
        if kind in ("text", "input_text", "output_text"):
            texts.append(as_text(value, "content"))
        elif kind in _REASONING:
            thoughts.append(as_text(value, kind))
        elif kind == "tool_call":
            calls += _calls(value)
        else:
            raise BadRow(f"a message has a part of type {kind!r}, and the model reads only text")
    reasoning, text = "\n".join(filter(None, thoughts)), "\n".join(texts)
    if role != "assistant" and (calls or reasoning):
        raise BadRow(f"only the assistant can reason or call tools, but a {role} turn does")
    return Turn(role, text, reasoning.strip(), tuple(calls))


def _are_parts(content: Any) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(p, dict) and p.get("type") == "text" for p in content)
    )


def read_messages(value: Any, key: str) -> list[Turn]:
    listed = as_json(value, key) if isinstance(value, str) else value
    if not isinstance(listed, list) or not all(isinstance(message, dict) for message in listed):
        raise BadRow(f'"{key}" must be a list of objects, such as {{"role": "user", "content": "..."}}')
    messages = [named(message) for message in listed]
    names = [message.get("role", message.get("from")) for message in messages]
    if all(name is None for name in names):
        if others := {name for message in messages for name in message} - {"content", "value"}:
            raise BadRow(f'turns have no "role" or "from", but have: {", ".join(sorted(others))}')
        if len(messages) % 2:  # a leading system turn would swap every question with its answer
            raise BadRow(f'{len(messages)} turns without roles cannot be question-answer pairs. Give each a "role"')
        names = ["user", "assistant"] * (len(messages) // 2)
    return [_message(as_text(name, "role"), message) for name, message in zip(names, messages, strict=True)]


def _tools(row: dict[str, Any]) -> list[dict[str, Any]]:
    given = next((as_json(row[key], key) for key in ("tools", "functions") if row.get(key)), None) or []
    tools = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in _as_list(given)]
    if not all(isinstance(tool, dict) and "name" in tool for tool in tools):
        raise BadRow('"tools" must be a list of functions, each with a "name"')
    return [{"type": "function", "function": tool} for tool in tools]


def build_chat(row: dict[str, Any], messages: list[Turn]) -> Chat:
    """`row` may hold a system turn and tools. The chat need not have an answer yet."""
    if media := next((key for key in _MEDIA if row.get(key)), None):
        raise BadRow(f'this chat has "{media}", and the model reads only text')
    system = as_text(row.get("system", row.get("system_prompt", "")), "system")
    if Turn("system", system) not in messages:
        messages = [Turn("system", system), *messages]
    turns = [turn for turn in messages if turn.role != "system" or turn.content]
    if not any(turn.role == "user" for turn in turns):
        raise BadRow("the chat has no user turn")
    for number, (before, turn) in enumerate(pairwise([Turn("system", ""), *turns]), 1):
        if turn.role in ("user", "assistant") and not turn.content.strip() and not turn.calls:  # reasoning is no answer
            raise EmptyText(f"turn {number} ({turn.role}) is empty")
        if turn.role == "tool" != before.role and not before.calls and "<tool_call>" not in before.content:
            raise BadRow(f"turn {number} is a tool's result, but no tool call comes before it")
    return Chat(tuple(turns), tuple(_tools(row)))


def parse_chat(row: dict[str, Any]) -> Chat:
    """A chat in OpenAI's layout."""
    return build_chat(row, read_messages(row.get("messages"), "messages"))
