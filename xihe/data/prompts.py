"""Rows as questions to ask a model, with the answers that the file gives for them."""

import re
from typing import Any, NamedTuple

from xihe.data.layouts import parse_record
from xihe.data.nested import FURTHER_ANSWERS
from xihe.data.records import BadRow, Chat, Document, Turn
from xihe.data.values import named

PROMPT_LAYOUTS = [("prompt",), ("question",), ("instruction",), ("query",), ("问题",)]
_HEADING = re.compile(r"#{1,6} |第.{1,7}[章节回条]\s")
_TWO_SENTENCES = re.compile(r"[^\W\d][.!?]\W{0,2}\s\W{0,2}\w|[。！？]\W{0,2}\w")


class Prompt(NamedTuple):
    chat: Chat  # up to its last answer
    answer: Turn | None = None  # that answer, if the row has one that is not marked as context
    also_right: tuple[str, ...] = ()  # further answers, as SQuAD has them


def read_prompt(value: Any) -> Prompt | Document:
    """From a chat or a pair, whose last answer may be missing."""
    row = named(value)
    try:
        record, has_answer = parse_record(row), True
    except BadRow as error:
        row.inner.clear()  # they were half read
        row["answer (not readable)"], row["answer"] = row.peek("answer"), "to come"
        try:
            record, has_answer = parse_record(row), False
        except BadRow:
            raise error from None
    if isinstance(record, Document):
        return record
    chat, answer = record.parts[0].split_last_answer()
    return Prompt(chat, answer if has_answer and answer.is_target else None, tuple(row.get(FURTHER_ANSWERS, ())))


def as_prompts(read: Prompt | Document, by_line: bool) -> list[Prompt]:
    """A text is one prompt, or each of its lines is."""
    if isinstance(read, Prompt):
        return [read]
    texts = map(str.strip, read.text.splitlines()) if by_line else [read.text]
    return [Prompt(Chat((Turn("user", text),))) for text in texts if text.strip()]


def is_prose(text: str) -> bool:
    """Whether a text file is a document, and not a list of questions or instructions, one on each line."""
    lines = [line for line in map(str.strip, text.splitlines()) if line]
    if 2 * sum(line.endswith(("?", "？")) for line in lines) >= len(lines):
        return False
    in_paragraphs = sum(1 for line in lines if _TWO_SENTENCES.search(line))
    return 3 * in_paragraphs > len(lines) or any(map(_HEADING.match, lines))
