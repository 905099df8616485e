"""Reading and writing chat files, and encoding chats as tokens: `<bos>用户：…\\n助手：…<eos>`."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from gpt_from_scratch.flags import DataFlags
from gpt_from_scratch.tokenizer import BOS, EOS, Tokenizer
from xihe.base.console import log
from xihe.base.errors import UserError
from xihe.base.files import replacing_write
from xihe.data.chatml import as_plain_turns
from xihe.data.layouts import parse_record
from xihe.data.reader import Skipped, read_records
from xihe.data.records import BadRow, Chat, Role, Turn

LABELS: dict[Role, str] = {"system": "系统：", "user": "用户：", "assistant": "助手："}


def single_turn_chat(question: str, answer: str) -> Chat:
    return Chat((Turn("user", question), Turn("assistant", answer)))


def read_chats(flags: DataFlags, limit: int | None = None, with_held_back: bool = False) -> list[Chat]:
    """Rows marked `held_back` are only for scoring, so they are skipped even if a folder or a glob includes them."""

    def parse(row: Any) -> Chat | None:
        chat = _parse_chat(row)
        return None if row.get("held_back") and not with_held_back else chat

    chats: list[Chat] = []
    held_back = 0
    for path in flags.find_files(flags.data_path):
        if len(chats) == limit:
            break
        skipped = Skipped()
        for chat in read_records(path, parse, skipped if flags.skip_bad_rows else None, fields=flags.fields):
            chats += [chat] if chat else []
            held_back += chat is None
            if len(chats) == limit:
                break
        skipped.report(path)
    if held_back:
        log(f"Left out {held_back:,} held-back row(s)")
    if not chats:
        raise UserError(f"no chats in {', '.join(map(str, flags.data_path))}. Name a file of questions and answers")
    return chats


def _parse_chat(row: Any) -> Chat:
    record = parse_record(row)
    if not isinstance(record, Chat):
        raise BadRow(f"this is a {record.kind} row, and this GPT trains on chats: questions with their answers")
    return as_plain_turns(record)


def write_chats(path: Path, chats: Iterable[Chat], **extra_fields: bool) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file, such as {path / 'chats.jsonl'}")
    if path.suffix.lower() not in (".jsonl", ".json"):
        raise UserError(f"{path} would hold plain JSONL, so its name must end in .jsonl")
    with replacing_write(path) as file:
        for chat in chats:
            row = chat.as_row("conversations") | extra_fields
            file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")


def segments(turns: Sequence[Turn]) -> Iterator[tuple[str, Turn | None]]:
    """A chat's text in order, each part with its turn if it is an answer. No token spans two parts."""
    for index, turn in enumerate(turns):
        yield "\n" * (index > 0) + LABELS[turn.role], None
        yield turn.content, turn if turn.role == "assistant" else None


def encode_chat(tokenizer: Tokenizer, turns: Sequence[Turn], answers_only: bool = True) -> tuple[list[int], list[bool]]:
    """The tokens, and which are targets. Every answer ends in <eos>, from which the model learns to stop."""
    tokens, is_target = [BOS], [False]
    for text, answer in segments(turns):
        ids = tokenizer.encode(text) + ([EOS] if answer else [])
        tokens += ids
        is_target += [answer.is_target if answer else not answers_only] * len(ids)
    return tokens, is_target


def encode_prompt(tokenizer: Tokenizer, turns: Sequence[Turn]) -> list[int]:
    """The tokens of the chat as in training, with its last answer left open."""
    if turns[-1].role != "assistant":
        turns = [*turns, Turn("assistant", "")]
    tokens, _ = encode_chat(tokenizer, turns)
    return tokens[:-1]


def parse_prompt(text: str) -> list[Turn]:
    """The turns of a typed prompt. Text before any label is the user's."""
    roles = {label: role for role, label in LABELS.items()}
    unlabelled, *parts = re.split(f"(?:^|\n)({'|'.join(roles)})", text)
    turns = [Turn(roles[label], content) for label, content in zip(parts[::2], parts[1::2], strict=True)]
    return [Turn("user", unlabelled), *turns] if unlabelled else turns
