"""What a user asks every answer to be: JSON that fits a schema, or one of a list. From flags, or from keywords."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from xihe.base.errors import UserError
from xihe.base.flags import Flags, option
from xihe.data.formats import format_of
from xihe.data.jsonfile import without_repeats
from xihe.data.textfile import open_text
from xihe.data.tokenizer import Tokenizer
from xihe.inference.grammar import MAX_GRAMMAR, Grammar, choice_grammar, json_grammar

MAX_FILE = 4 * MAX_GRAMMAR  # characters. Indentation takes no room in the grammar


def grammar_for(
    tokenizer: Tokenizer, json_schema: Mapping[str, Any] | None = None, allowed_answers: Sequence[str] | None = None
) -> Grammar | None:
    if json_schema is not None and allowed_answers is not None:
        raise UserError("give json_schema or allowed_answers, not both")
    if json_schema is not None:
        return Grammar(tokenizer, json_grammar(json_schema))
    return None if allowed_answers is None else Grammar(tokenizer, choice_grammar(allowed_answers))


@dataclass(kw_only=True)
class AnswerFormat(Flags):
    json_schema: str | None = option(None, "answer in JSON that fits this schema: a file, or the schema itself")
    allowed_answers: list[str] | None = option(None, "answer with one of these; or name a file with one a line")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.json_schema is not None and self.allowed_answers is not None:
            raise UserError("give --json_schema or --allowed_answers, not both")

    @cached_property
    def answer_format(self) -> dict[str, Any]:
        """The keywords for `grammar_for`, with any file read."""
        if self.json_schema is not None:
            return {"json_schema": _read_schema(self.json_schema)}
        if (answers := self.allowed_answers) is not None:
            return {"allowed_answers": _read_answers(Path(answers[0])) if len(answers) == 1 else answers}
        return {}


def _read(path: Path) -> str:
    with path.open("rb") as raw:
        try:
            text = open_text(raw, path).read(MAX_FILE + 1)
        except UnicodeError:
            raise UserError(f"{path} is cut off, or mixes encodings. Save it as UTF-8") from None
    if len(text) > MAX_FILE:
        raise UserError(f"{path} is longer than the limit of {MAX_FILE:,} characters")
    return text.lstrip("\ufeff")


def _parse(text: str, place: object) -> Any:
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place} is not valid JSON: {error}") from None


def _read_schema(typed: str) -> dict[str, Any]:
    is_inline = typed.lstrip().startswith("{")
    schema = _parse(typed, "--json_schema") if is_inline else _parse(_read(Path(typed)), typed)
    if not isinstance(schema, dict):
        raise UserError(f'{typed} must hold a JSON schema, such as {{"type": "object"}}')
    return schema


def _read_answers(path: Path) -> list[str]:
    if not path.exists():
        raise UserError(f"--allowed_answers: there is no file {path}. Name one, or two or more answers between spaces")
    if format_of(path) not in ("text", "json", None):
        raise UserError(f"{path}: the allowed answers must be a text file with one a line, or a JSON list")
    text = _read(path)
    is_json = format_of(path) == "json" or re.match(r'\s*\[\s*"', text)  # or a list that was saved as .txt
    answers = _parse(text, path) if is_json else text.splitlines()
    if not isinstance(answers, list) or not all(isinstance(one, str) for one in answers):
        raise UserError(f'{path} must hold a list of texts, such as ["yes", "no"]')
    if not (answers := [one.strip() for one in answers if one.strip()]):
        raise UserError(f"{path} holds no answers")
    return answers
