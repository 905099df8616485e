"""What every data file is read into: documents, chats and preference pairs."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

Kind = Literal["text", "chat", "pair"]
Role = Literal["system", "user", "assistant"]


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
    turns: tuple[Turn, ...]  # tools and reasoning are text in them, as chatml.py writes it
    uses_tools: bool = False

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
