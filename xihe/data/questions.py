"""Questions that a model answers in order to learn, each with the rest of its row for a reward function to read."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from xihe.base.errors import UserError
from xihe.data import keys
from xihe.data.chatml import answer_text
from xihe.data.formats import find_layout, format_of, read_rows
from xihe.data.options import ReadOptions
from xihe.data.prompts import PROMPT_LAYOUTS, as_prompts, is_prose, read_prompt
from xihe.data.reader import Skipped, logged, parse_rows
from xihe.data.records import Chat, Document
from xihe.data.values import as_json_text, named


class Question(NamedTuple):
    chat: Chat  # up to where the answer begins
    references: tuple[str, ...]  # the right answers, if the row has any
    columns: dict[str, Any]  # the whole row, with its keys in lower case
    is_messages: bool  # whether the row gives the question as a list of messages, and not as a text


def read_questions(paths: Sequence[str], options: ReadOptions, keep_columns: bool = False) -> list[list[Question]]:
    """Those of each file. Without `keep_columns`, a column that is neither question nor answer is named as unused."""
    questions: list[list[Question]] = []
    for path in options.find_files(paths):
        skipped, note, has_fields = Skipped(), logged(path), options.fields.are_in(path)
        rows = read_rows(path, options.fields.columns if has_fields else find_layout(path, PROMPT_LAYOUTS)[0], note)
        parse = partial(_parse, path, options.fields.apply if has_fields else None, keep_columns)
        parsed = parse_rows(path, rows, parse, skipped if options.skip_bad_rows else None, note)
        questions.append([question for of_a_row in parsed for question in of_a_row])
        skipped.report(path)
    if not any(questions):
        raise UserError(f"{', '.join(paths)} holds no questions")
    return questions


def _parse(path: Path, by_fields: Any, keep_columns: bool, row: Any) -> list[Question]:
    row = named(row)
    columns = {key: json.loads(as_json_text(row[key], key)) for key in row} if keep_columns else {}
    is_messages = any(isinstance(row.peek(key), list) for key in ("prompt", *keys.LISTS))
    read, by_line = read_prompt(by_fields(row) if by_fields else row), format_of(path) == "text"
    if isinstance(read, Document) and (not by_line or is_prose(read.text)):
        raise UserError(f"{path} holds documents, not questions. Name a column of questions with --question_fields")
    if isinstance(read, Document) and keep_columns:  # the row is the whole file
        return [Question(chat, (), {"text": chat.turns[-1].content}, False) for chat, *_ in as_prompts(read, by_line)]
    return [
        Question(chat, (answer_text("", answer.content, answer.calls), *others) if answer else (), columns, is_messages)
        for chat, answer, others in as_prompts(read, by_line)
    ]
