"""The layouts that data sets come in, all turned into a Document or a Chat."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

Kind = Literal["text", "chat", "pair"]
Role = Literal["system", "user", "assistant"]

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
}
# Reading around these would train on something other than what the row says, so the row is refused.
_UNREAD = ("tools", "functions", "tool_calls", "function_call", "reasoning", "reasoning_content", "images")
_SIDES = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))


class BadRow(Exception):
    """A row that fits no layout. The reader adds the file and the line."""


class Turn(NamedTuple):
    role: Role
    content: str


@dataclass(frozen=True)
class Document:
    kind: ClassVar[Kind] = "text"
    text: str
    source: str = ""

    @property
    def origin(self) -> str:
        """What related records have in common. The validation split keeps them on one side."""
        return self.source or self.text

    @property
    def parts(self) -> tuple["Document"]:
        """What is tokenized."""
        return (self,)


@dataclass(frozen=True)
class Chat:
    kind: ClassVar[Kind] = "chat"
    turns: tuple[Turn, ...]

    @property
    def origin(self) -> str:
        """Branches of one conversation share their opening question, and often their first answers."""
        return next(turn.content for turn in self.turns if turn.role == "user")

    @property
    def parts(self) -> tuple["Chat"]:
        return (self,)


@dataclass(frozen=True)
class Pair:
    """Two chats that differ in their last answer alone."""

    kind: ClassVar[Kind] = "pair"
    chosen: Chat
    rejected: Chat

    @property
    def origin(self) -> str:
        return self.chosen.origin

    @property
    def parts(self) -> tuple[Chat, Chat]:
        return self.chosen, self.rejected


Record = Document | Chat | Pair


def as_messages(question: str, answer: str) -> list[dict[str, str]]:
    """One exchange in the layout that Xihe writes."""
    return [Turn("user", question)._asdict(), Turn("assistant", answer)._asdict()]


def parse_record(row: Any) -> Record:
    if not isinstance(row, dict):
        raise BadRow('a row must be a JSON object, such as {"text": "..."}')
    if any(key in row for keys in _SIDES for key in keys) or isinstance(row.get("output"), list):
        return _pair(row)
    if "text" not in row and (row.get("label") is False or row.keys() >= {"label", "completion"}):
        raise BadRow('this is unpaired preference data (an answer and a "label", as for KTO), not a chat or a pair')
    for key in ("conversations", "messages"):
        if row.get(key) is not None:
            return _chat(row, _listed_turns(row[key], key))
    if row.get("instruction") is not None:
        return _chat(row, [*_alpaca_question(row), Turn("assistant", as_text(row.get("output"), "output"))])
    if "text" in row:
        source = row.get("source")
        return Document(as_text(row["text"], "text"), source if isinstance(source, str) else "")
    keys = ", ".join(list(row)[:10]) or "none"
    raise BadRow(f'expected a "text", "conversations", "messages" or "instruction" key; this row has: {keys}')


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        found = {type(None): "missing or null", list: "a list", dict: "an object"}.get(type(value), repr(value))
        raise BadRow(f'"{name}" must be text, but is {found}')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f'"{name}" holds half of a character ({value[error.start]!a}). Remove it') from None
    return value


def _optional_text(row: dict[str, Any], name: str) -> str:
    return "" if row.get(name) is None else as_text(row[name], name)


def _refuse_unread(fields: dict[str, Any]) -> None:
    for key in _UNREAD:
        if fields.get(key) and fields[key] != "[]":
            raise BadRow(f'chats with "{key}" are not supported')
    if fields.get("weight") in ("0", "0.0"):
        raise BadRow('the answer is marked as not to be learned ("weight": 0)')


def _chat(row: dict[str, Any], turns: list[Turn]) -> Chat:
    _refuse_unread(row)
    if (system := _optional_text(row, "system")) and Turn("system", system) not in turns:
        turns.insert(0, Turn("system", system))
    turns = [turn for turn in turns if turn.role != "system" or turn.content]
    for role in ("user", "assistant"):
        if not any(turn.role == role for turn in turns):
            raise BadRow(f"the chat has no {role} turn")
    for number, turn in enumerate(turns, 1):
        if turn.role != "system" and not turn.content.strip():
            raise BadRow(f"turn {number} ({turn.role}) is empty")
    return Chat(tuple(turns))


def _listed_turns(messages: Any, key: str) -> list[Turn]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BadRow(f'"{key}" must be a list of objects, such as {{"role": "user", "content": "..."}}')
    names = [message.get("role", message.get("from")) for message in messages]
    if all(name is None for name in names):
        if others := {name for message in messages for name in message} - {"content", "value"}:
            raise BadRow(f'turns have no "role" or "from", but have: {", ".join(sorted(others))}')
        if len(messages) % 2:  # a leading system turn would swap every question with its answer
            raise BadRow(f'{len(messages)} turns without roles cannot be question-answer pairs. Give each a "role"')
        names = ["user", "assistant"] * (len(messages) // 2)
    turns = []
    for name, message in zip(names, messages, strict=True):
        _refuse_unread(message)
        role = _ROLES.get(as_text(name, "role").strip().lower())
        if role is None:
            raise BadRow(f"the role {name!r} is not supported. Roles are: {', '.join(_ROLES)}")
        turns.append(Turn(role, as_text(message.get("content", message.get("value")), "content")))
    return turns


def _alpaca_question(row: dict[str, Any]) -> list[Turn]:
    history = row.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow('"history" must be a list of [question, answer] pairs')
    turns = []
    for question, answer in history:
        turns += [Turn("user", as_text(question, "history")), Turn("assistant", as_text(answer, "history"))]
    parts = (as_text(row["instruction"], "instruction"), _optional_text(row, "input"))
    question = "\n".join(part for part in parts if part.strip())
    return [*turns, Turn("user", question)]


def _as_turns(value: Any, key: str, role: Role) -> list[Turn]:
    """Text, a message, or a list of messages."""
    if isinstance(value, list | dict):
        return _listed_turns(value if isinstance(value, list) else [value], key)
    return [Turn(role, as_text(value, key))]


def _shared_turns(row: dict[str, Any]) -> list[Turn]:
    """What a pair gives apart from its two sides. Perhaps nothing: each side may be a whole chat."""
    if row.get("instruction") is not None:
        return _alpaca_question(row)
    if isinstance(row.get("input"), dict):
        _refuse_unread(row["input"])
        return _listed_turns(row["input"].get("messages"), "input.messages")
    key = next((key for key in ("prompt", "conversations", "messages", "question", "input") if row.get(key)), None)
    return _as_turns(row[key], key, "user") if key else []


def _pair(row: dict[str, Any]) -> Pair:
    if keys := next((keys for keys in _SIDES if any(key in row for key in keys)), None):
        sides = [_as_turns(row.get(key), key, "assistant") for key in keys]
    elif len(ranked := row["output"]) >= 2:  # best first
        sides = [_as_turns(answer, "output", "assistant") for answer in (ranked[0], ranked[-1])]
    else:
        raise BadRow('"output" must be text, or a list of two or more answers with the best first')
    # Some sets repeat the question beside two whole chats.
    whole = all(any(turn.role == "user" for turn in side) and side[0].role != "assistant" for side in sides)
    shared = [] if whole and not isinstance(row.get("prompt"), list) else _shared_turns(row)
    chosen, rejected = (_chat(row, side if side[: len(shared)] == shared else shared + side) for side in sides)
    if any([turn.role for turn in chat.turns[-2:]] != ["user", "assistant"] for chat in (chosen, rejected)):
        raise BadRow("each side of a pair must end with a question and its answer")
    if chosen.turns[:-1] != rejected.turns[:-1]:
        raise BadRow("the two sides differ before their last answer, so they do not answer the same question")
    return Pair(chosen, rejected)
