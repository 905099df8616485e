"""What every data file is read into: documents, chats and preference pairs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

Note = Callable[[str], None]  # takes a sentence about what a reader left out of a file
Kind = Literal["text", "chat", "pair"]
Role = Literal["system", "user", "assistant", "tool"]


class Row(NamedTuple):
    """What a file holds at one place, before its layout is known."""

    place: str  # such as "line 7"
    value: Any = None
    problem: str | None = None  # why it could not be read


class BadRow(Exception):
    """A row that fits no layout. The reader adds the file and the line."""


class EmptyText(BadRow):
    """A question or an answer with nothing in it."""


class Turn(NamedTuple):
    role: Role
    content: str
    reasoning: str = ""
    calls: tuple[dict[str, Any], ...] = ()  # of tools, each with a name and arguments
    context_only: bool = False  # an answer that the data marks as not to be trained on

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and not self.context_only

    def as_message(self) -> dict[str, Any]:
        """As chat templates take it."""
        calls = [{"type": "function", "function": call} for call in self.calls]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": self.role, "content": self.content} | {key: value for key, value in more.items() if value}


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
    tools: tuple[dict[str, Any], ...] = ()  # in OpenAI's layout

    @property
    def origin(self) -> str:
        """Branches of one conversation share their opening question, and often their first answers."""
        return next(turn.content for turn in self.turns if turn.role == "user")

    @property
    def parts(self) -> tuple["Chat"]:
        return (self,)

    def split_last_answer(self) -> tuple["Chat", Turn]:
        at = max(at for at, turn in enumerate(self.turns) if turn.role == "assistant")
        return Chat(self.turns[:at], self.tools), self.turns[at]

    def as_row(self, key: str = "messages") -> dict[str, Any]:
        """As Xihe writes it: in OpenAI's layout, where a weight of 0 marks an answer that is only context."""
        messages = [turn.as_message() | ({"weight": 0} if turn.context_only else {}) for turn in self.turns]
        return {key: messages} | ({"tools": list(self.tools)} if self.tools else {})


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
    return [Turn("user", question).as_message(), Turn("assistant", answer).as_message()]
