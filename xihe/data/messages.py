"""A list of messages, in any of the common forms, as a Chat."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, groupby, pairwise
from typing import Any, get_args

from xihe.data import keys
from xihe.data.records import BadRow, Chat, EmptyText, Role, Turn
from xihe.data.values import Number, Tracked, as_json, as_text, holds_data, named

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response"), "tool"),
}
_YES_OR_NO = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant):")


def is_message(value: Any) -> bool:
    """Whether an object is a turn of a chat, and not data that happens to have a key such as "from"."""
    fields = named(value)
    role = str(fields.first(keys.ROLE)).strip().lower()
    has_role = "role" in fields or role in _ROLES  # an unknown "role" is refused by name, not trained on as JSON
    return has_role and any(key in fields for key in (*keys.CONTENT, "tool_calls", "function_call"))


def are_messages(value: Any) -> bool:
    """Whether this is a message or a list of them, with roles or without, and not data to be taken as JSON text."""
    if not isinstance(value, list):
        return isinstance(value, dict) and is_message(value)
    if not value or not all(isinstance(item, dict) for item in value):
        return False
    return any(map(is_message, value)) or all(_is_bare(named(item)) for item in value)


def _is_bare(message: Tracked) -> bool:
    """A text with no role, which its place in the list then gives it."""
    return message.keys() - keys.TRAINED in ({"content"}, {"value"})


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _calls(value: Any, message: Tracked) -> list[dict[str, Any]]:
    calls = []
    for entry in _as_list(as_json(value, "a tool call")):
        call = message.nested(named(entry, "a tool call").get("function", entry), "tool_calls", "a tool call")
        call.setdefault("id", named(entry).peek("id"))
        call.taken |= {"id", "type"}  # an API's bookkeeping
        given: Any = next((call[key] for key in ("arguments", "parameters", "args", "input") if call.get(key)), {})
        if not isinstance(arguments := as_json(given, "arguments"), dict):
            raise BadRow('a tool call\'s "arguments" must be a JSON object')
        calls.append({"name": as_text(call.get("name"), "name"), "arguments": arguments})
    return calls


def reasoning_of(fields: Tracked) -> str:
    """A flag or a score under such a name, as in "thinking": true, is not reasoning."""
    for key in keys.REASONING:
        if isinstance(value := fields.peek(key), str | BadRow) and not isinstance(value, Number) and holds_data(value):
            return as_text(fields[key], key)
    return ""


def as_weight(mark: Any) -> float | None:
    """None for what is neither a number nor a yes or no."""
    typed = str(mark).strip().lower() or "true"
    try:
        return _YES_OR_NO[typed] if typed in _YES_OR_NO else float(typed)
    except ValueError:
        return None


def _is_marked_as_context(fields: Tracked, role: Role, marks: Collection[str] = keys.TRAINED) -> bool:
    """A mark that cannot be followed, such as a weight of 0.5 or a question to train on, stays an unused key."""
    is_context = False
    for key in fields.keys() & marks:
        if (weight := as_weight(fields.peek(key))) is None:
            raise BadRow(f'a turn\'s "{key}" must be true, false, 1 or 0, but is {fields.peek(key)!s:.40}')
        if weight == 0 or (weight == 1 and role == "assistant"):
            fields.taken.add(key)
        is_context |= weight == 0
    return is_context and role == "assistant"


def _message(role_name: str, fields: Tracked, content: Any) -> Turn:
    role = _ROLES.get(role_name)
    if role is None:
        raise BadRow(f"the role {role_name!r} is not supported. Roles are: {', '.join(_ROLES)}")
    if role_name in ("function_call", "tool_call"):
        content = [{"type": "tool_call", "value": content}]
    elif role == "tool" and not isinstance(content, str) and not are_parts(content):
        content = json.dumps(as_json(content, "content"), ensure_ascii=False)  # a result given as data

    texts, thoughts, marks = [], [reasoning_of(fields)], set()
    calls = [call for key in ("tool_calls", "function_call") if fields.get(key) for call in _calls(fields[key], fields)]
    if not isinstance(content, list):
        texts, content = [as_text(content, "content")], []
    for part in (fields.nested(part, "content", "a part of a message") for part in content):
        kind, value = part.get("type", "text"), part.first(("text", "value", "content", "thinking"))
        marks.add(_is_marked_as_context(part, role))
        if kind in ("text", "input_text", "output_text"):
            texts.append(as_text(value, "content"))
        elif kind in keys.REASONING:
            thoughts.append(as_text(value, kind))
        elif kind == "tool_call":
            calls += _calls(value, fields)
        else:
            raise BadRow(f"a message has a part of type {kind!r}, and the model reads only text")
    reasoning, text = "\n".join(filter(None, thoughts)), "\n".join(texts)
    if role != "assistant" and (calls or reasoning):
        raise BadRow(f"only the assistant can reason or call tools, but a {role} turn does")
    context_only = _is_marked_as_context(fields, role) or marks == {True}
    if any(marks) and not context_only:
        raise BadRow("only a part of an answer is marked as not to be trained on. Mark all of it or none")
    return Turn(role, text, reasoning.strip(), tuple(calls), context_only)


def are_parts(content: Any) -> bool:
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(p, dict) and p.get("type") == "text" for p in content)
    )


def read_messages(value: Any, key: str, row: Tracked) -> list[Turn]:
    """`value` stands in `row` under `key`."""
    listed = as_json(value, key) if isinstance(value, str) else value
    if not isinstance(listed, list) or not all(isinstance(message, dict) for message in listed):
        raise BadRow(f'"{key}" must be a list of objects, such as {{"role": "user", "content": "..."}}')
    messages = [row.nested(message, key) for message in listed]
    names = [message.first(keys.ROLE) for message in messages]
    if all(name is None for name in names):
        if all(one.key_among(keys.USER_SAYS) for one in messages):
            return [turn for one in messages for turn in _exchange(one)]
        if others := {name for message in messages for name in message} - {*keys.CONTENT, *keys.TRAINED}:
            raise BadRow(f'turns have no "role" or "from", but have: {", ".join(sorted(others))}')
        if len(messages) % 2:  # a leading system turn would swap every question with its answer
            raise BadRow(f'{len(messages)} turns without roles cannot be question-answer pairs. Give each a "role"')
        names = ["user", "assistant"] * (len(messages) // 2)
    turns: list[Turn] = []
    for name, message in _in_call_order([as_text(name, "role").strip().lower() for name in names], messages):
        turn = _message(name, message, message.first(keys.CONTENT, ""))
        # ms-swift gives each call a turn of its own, though the model says them all, and any text before, in one go.
        if name == "tool_call" and turns and turns[-1].role == "assistant" and turns[-1].is_target == turn.is_target:
            turns[-1] = turns[-1]._replace(calls=turns[-1].calls + turn.calls)
        else:
            turns.append(turn)
    return turns


def _in_call_order(names: list[str], messages: list[Tracked]) -> Iterator[tuple[str, Tracked]]:
    """Each message with its role. Ids are not trained on, so only their order ties parallel results to their calls.

    A message's calls are known once the caller has read it.
    """
    ids: list[list[str]] = []  # of the calls in each of the last answers
    for role, group in groupby(zip(names, messages, strict=True), lambda pair: _ROLES.get(pair[0])):
        run = list(group)
        if role == "tool":
            places = {call: at for at, call in enumerate(chain(*ids))}
            answered = [str(message.first(keys.CALL_ID, "")) for _, message in run]
            if places.keys() >= (given := set(answered)):
                if any(first not in given and then in given for first, then in pairwise(ids[-1])):
                    raise BadRow("a tool call has no result, so the next call's result would be taken for it")
                run = [run[at] for at in sorted(range(len(run)), key=lambda at: places[answered[at]])]
        yield from run
        ids = [[str(call.peek("id")) for key, call in message.inner if key == "tool_calls"] for _, message in run]


def _exchange(fields: Tracked) -> list[Turn]:
    """One entry that holds a question and its answer, as in Firefly and XTuner."""
    return [
        Turn("system", as_text(fields.first(keys.SYSTEM, ""), "system")),
        Turn("user", as_text(fields.first(keys.USER_SAYS), "human")),
        _message("assistant", fields, fields.first(keys.ASSISTANT_SAYS, "")),
    ]


def read_transcript(text: str) -> list[Turn]:
    """The turns of "\\n\\nHuman: ...\\n\\nAssistant: ...", as in Anthropic's HH-RLHF. Empty for any other text."""
    parts = _SPEAKER.split(text)[1:] if _SPEAKER.match(text) else []
    if parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return []
    return [Turn(_ROLES[name.lower()], said.strip()) for name, said in zip(parts[::2], parts[1::2], strict=True)]


def _tools(row: Tracked) -> list[dict[str, Any]]:
    """Those of the row, and of its messages: some sets list them on the system turn."""
    tools: list[dict[str, Any]] = []
    for holder in (row, *(message for _, message in row.inner)):
        given = next((as_json(holder[key], key) for key in keys.TOOLS if holder.get(key)), None) or []
        listed = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in _as_list(given)]
        if not all(isinstance(tool, dict) and "name" in tool for tool in listed):
            raise BadRow('"tools" must be a list of functions, each with a "name"')
        tools += [tool for tool in listed if tool and tool not in tools]
    return [{"type": "function", "function": tool} for tool in tools]


def build_chat(row: Tracked, messages: list[Turn], may_be_empty: Collection[Role] = ("system", "tool")) -> Chat:
    """`row` may hold a system turn, tools, and a mark for all its answers. The chat need not have an answer yet."""
    if media := next((key for key in keys.MEDIA if row.get(key)), None):
        raise BadRow(f'this chat has "{media}", and the model reads only text')
    system = as_text(row.first(keys.SYSTEM, ""), "system")
    if Turn("system", system) not in messages:
        messages = [Turn("system", system), *messages]
    turns = [turn for turn in messages if turn.role != "system" or turn.content]
    marks = [key for key in keys.ROW_TRAINED if key in row and as_weight(row.peek(key)) is not None]
    if _is_marked_as_context(row, "assistant", marks):
        turns = [turn._replace(context_only=turn.role == "assistant") for turn in turns]
    if not any(turn.role == "user" for turn in turns):
        raise BadRow("the chat has no user turn")
    for number, (before, turn) in enumerate(pairwise([Turn("system", ""), *turns]), 1):
        if turn.role not in may_be_empty and not turn.content.strip() and not turn.calls:  # reasoning is no answer
            raise EmptyText(f"turn {number} ({turn.role}) is empty")
        if turn.role == "tool" != before.role and not before.calls and "<tool_call>" not in before.content:
            raise BadRow(f"turn {number} is a tool's result, but no tool call comes before it")
    return Chat(tuple(turns), tuple(_tools(row)))


def _with_refusal_as_text(message: Any) -> Any:
    """OpenAI keeps what a model said in declining apart from the content."""
    if not isinstance(message, dict):
        return message
    content = message.get("content") or message.get("refusal") or message.get("content")
    if isinstance(content, list):
        is_refusal = [isinstance(part, dict) and part.get("type") == "refusal" for part in content]
        content = [{"text": part.get("refusal")} if it else part for part, it in zip(content, is_refusal, strict=True)]
    return message | {"content": content}


def parse_chat(value: dict[str, Any]) -> Chat:
    """A client's chat, in OpenAI's layout. Unlike in training data a turn may be empty, as a stopped answer is."""
    if isinstance(messages := value.get("messages"), list):
        value = value | {"messages": list(map(_with_refusal_as_text, messages))}
    row = named(value)
    return build_chat(row, read_messages(row.get("messages"), "messages", row), may_be_empty=get_args(Role))
