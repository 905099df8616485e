"""The quality filter: drop chats with unwanted phrases or short answers, and duplicates."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from gpt_from_scratch.flags import DataFlags
from xihe.base.errors import UserError
from xihe.base.files import read_json
from xihe.base.flags import option
from xihe.data.records import Chat


@dataclass(kw_only=True)
class QualityFlags(DataFlags):
    phrases: Path | None = option(None, "a JSON object of reasons, each with its phrases (default: built in)")
    min_answer_chars: int = option(10, "drop a chat with a shorter answer", at_least=0)


def read_phrases(path: Path) -> dict[str, list[str]]:
    """Named lists of phrases, in lower case. The entry "about" is a comment, and is ignored."""
    fix = 'It should look like {"name": ["a phrase", "another"]}'
    try:
        stored = read_json(path)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. {fix}") from None
    if not isinstance(stored, dict):
        raise UserError(f"{path} is not a JSON object. {fix}")
    stored.pop("about", None)
    for name, phrases in stored.items():
        if not isinstance(phrases, list) or not all(isinstance(phrase, str) and phrase.strip() for phrase in phrases):
            raise UserError(f'{path}: "{name}" is not a list of phrases, or one of them is empty. {fix}')
    return {name: [phrase.lower() for phrase in phrases] for name, phrases in stored.items()}


def first_match(text: str, lists: dict[str, list[str]]) -> str | None:
    """The name of the first list with a phrase in the text."""
    text = text.lower()
    return next((name for name, phrases in lists.items() if any(phrase in text for phrase in phrases)), None)


def clean_chats(chats: list[Chat], flags: QualityFlags) -> tuple[list[Chat], Counter[str]]:
    """The chats to keep, and how many were dropped for each reason. A chat counts under its first reason only."""
    phrases = read_phrases(flags.phrases or Path(__file__).with_name("phrases.json"))
    kept: dict[Chat, None] = {}  # a set that keeps its order
    dropped = Counter(dict.fromkeys([*phrases, "short answer", "duplicate"], 0))
    for chat in chats:
        answers = [turn.content.strip() for turn in chat.turns if turn.role == "assistant"]
        if reason := first_match("\n".join(answers), phrases):
            dropped[reason] += 1
        elif min(map(len, answers)) < flags.min_answer_chars:
            dropped["short answer"] += 1
        elif chat in kept:
            dropped["duplicate"] += 1
        else:
            kept[chat] = None
    return list(kept), dropped
