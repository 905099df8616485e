"""The layouts that data sets come in, all turned into a Document, a Chat or a Pair. The table is LAYOUTS."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, NoReturn

from xihe.data import keys
from xihe.data.choices import is_multiple_choice
from xihe.data.messages import (
    are_messages,
    are_parts,
    as_weight,
    build_chat,
    read_messages,
    read_transcript,
    reasoning_of,
)
from xihe.data.nested import has_spans, span_answer
from xihe.data.records import BadRow, Chat, Document, Pair, Record, Role, Turn
from xihe.data.values import Tracked, as_json, as_json_text, as_passage, as_text, holds_data, named

EXPECTED = (
    "text; messages; question and answer (问题, 答案); instruction and output; prompt and completion; "
    "or chosen and rejected"
)
RENAME = "Name other fields with --question_fields and --answer_field, or convert the file with prepare_hf.py"


# The parts of a row


def _one_of(row: Tracked, names: Collection[str]) -> str | None:
    present = [key for key in names if key in row]
    filled = [key for key in present if row[key] != ""]
    if rival := next((key for key in filled if row[key] != row[filled[0]]), None):
        raise BadRow(f'the row has both "{filled[0]}" and "{rival}". Choose with --question_fields and --answer_field')
    return next(iter(filled or present), None)


def _is_data_list(value: Any) -> bool:
    """Objects that are not messages, as the answer to an extraction task is."""
    are_objects = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    return are_objects and not are_messages(value) and not are_parts(value)


def _as_answer(value: Any, key: str, row: Tracked) -> list[Turn]:
    """Text, a message, or a list of messages. Any other object stands for its JSON text."""
    if isinstance(value, dict) and not are_messages(value):
        return [Turn("assistant", as_json_text(value, key))]
    if isinstance(value, list | dict):
        return read_messages(value if isinstance(value, list) else [value], key, row)
    return [Turn("assistant", as_text(value, key))]


def _answer(row: Tracked) -> list[Turn]:
    """Empty if the row has none."""
    if not (key := _one_of(row, keys.ANSWERS)):
        return []
    value = span_answer(row) if key == "answers" and has_spans(row) else row[key]
    if are_messages(value):
        return _as_answer(value, key, row)
    if isinstance(value, list):
        if not _is_data_list(value) or key in ("answers", "completion"):  # which list alternatives, and messages
            raise BadRow(f'"{key}" is a list. Give one answer, or name it with --answer_field to take its JSON text')
        value = as_json_text(value, key)
    return [_as_answer(value, key, row)[0]._replace(reasoning=reasoning_of(row).strip())]


def _question(row: Tracked) -> list[Turn]:
    """The row's question and earlier turns. An input and a passage follow the question on new lines."""
    key = _one_of(row, keys.QUESTIONS)
    if key and isinstance(row[key], list):
        return read_messages(row[key], key, row)
    history = row.get("history") or []
    history = as_json(history, "history") if isinstance(history, str) else history
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow('"history" must be a list of [question, answer] pairs')
    roles: tuple[Role, Role] = ("user", "assistant")
    earlier = [Turn(role, as_text(text, "history")) for pair in history for role, text in zip(roles, pair, strict=True)]
    parts = [as_text(row[name], name) for name in (key, "input") if name and name in row]
    parts += [as_passage(row[name], name) for name in keys.PASSAGES if name in row]
    text = "\n".join(part for part in parts if part.strip())
    if (spoken := read_transcript(text))[-1:] == [Turn("assistant", "")]:  # it ends by asking for the answer
        return earlier + spoken[:-1]
    return [*earlier, Turn("user", text)] if parts else []


# Documents and chats


def _document(row: Tracked) -> Document:
    return Document(as_text(row["text"], "text"), row["source"] if isinstance(row.peek("source"), str) else "")


def _question_and_answer(row: Tracked) -> Chat:
    return _answered(build_chat(row, [*_question(row), *_answer(row)]))


def _listed_chat(row: Tracked) -> Chat:
    """The last answer may stand beside the list."""
    messages = read_messages(row.first(keys.LISTS), row.key_among(keys.LISTS) or "", row)
    if messages and messages[-1].role == "user":
        messages += _answer(row)
    return _answered(build_chat(row, messages))


def _answered(chat: Chat) -> Chat:
    if not any(turn.role == "assistant" for turn in chat.turns):
        raise BadRow("the chat has no assistant turn")
    return chat


# Preference pairs


def _two_sides(row: Tracked) -> Pair:
    given = {key: row.get(key) for key in (row.key_among(side) or side[0] for side in (keys.CHOSEN, keys.REJECTED))}
    spoken = [read_transcript(as_text(value, key)) if isinstance(value, str) else [] for key, value in given.items()]
    return _pair(row, spoken if all(spoken) else [_as_answer(value, key, row) for key, value in given.items()])


def _is_ranked(row: Tracked) -> bool:
    return isinstance(output := row.peek("output"), list) and not _is_data_list(output)


def _ranked_answers(row: Tracked) -> Pair:
    if len(ranked := row["output"]) < 2:
        raise BadRow('"output" must be text, or a list of two or more answers with the best first')
    row["output between the best and the worst"] = ranked[1:-1]  # nothing takes it, so the reader names it
    return _pair(row, [_as_answer(answer, "output", row) for answer in (ranked[0], ranked[-1])])


def _has_rejected_answer(row: Tracked) -> bool:
    return any(holds_data(row.peek(key)) for key in keys.REJECTED_BESIDE_A_CHAT)


def _chat_and_rejected_answer(row: Tracked) -> Pair:
    """As in ms-swift: the chat's own last answer is the chosen one."""
    chosen = _listed_chat(row) if row.key_among(keys.LISTS) else _question_and_answer(row)
    key = _one_of(row, keys.REJECTED_BESIDE_A_CHAT) or ""
    worse = _as_answer(row[key], key, row)
    return _checked(chosen, build_chat(row, worse if _is_whole_chat(worse) else [*chosen.turns[:-1], *worse]))


def _is_whole_chat(turns: list[Turn]) -> bool:
    return bool(turns) and turns[0].role in ("system", "user")


def _pair(row: Tracked, sides: list[list[Turn]]) -> Pair:
    """Each side is a whole chat, or what follows the row's question."""
    if isinstance(row.peek("input"), dict):  # OpenAI keeps the messages and tools in there
        row = row.nested(row["input"], "input")
    if all(map(_is_whole_chat, sides)) and not isinstance(row.peek("prompt"), list):  # a question is only a repeat
        shared = []
    elif "prompt" not in row and (key := row.key_among(keys.LISTS)):
        shared = read_messages(row[key], key, row)
    else:
        shared = _question(row)
    return _checked(*(build_chat(row, side if side[: len(shared)] == shared else shared + side) for side in sides))


def _checked(chosen: Chat, rejected: Chat) -> Pair:
    endings = {tuple(turn.role for turn in chat.turns[-2:]) for chat in (chosen, rejected)}
    if endings - {("user", "assistant"), ("tool", "assistant")}:
        raise BadRow("each side of a pair must end with a question and its answer")
    if chosen.turns[:-1] != rejected.turns[:-1]:
        raise BadRow("the two sides differ before their last answer, so they do not answer the same question")
    if chosen.turns[-1].context_only or rejected.turns[-1].context_only:
        raise BadRow("a pair is trained on its last answers, but one of them is marked as not to be trained on")
    return Pair(chosen, rejected)


# Rows that would teach the wrong thing as chats


def _is_unpaired(row: Tracked) -> bool:
    """A label of 0 alone may be a class."""
    is_bad = as_weight(row.peek("kto_tag")) == 0 or str(row.peek("label")).strip().lower() == "false"
    return "text" not in row and (is_bad or "completion" in row)


def _refuse_unpaired(row: Tracked) -> NoReturn:
    key = row.key_among(keys.GOOD_OR_BAD)
    raise BadRow(f'this is unpaired preference data (an answer and a "{key}", as for KTO), not a chat or a pair')


def _refuse_choices(row: Tracked) -> NoReturn:
    raise BadRow(
        "this is a multiple-choice question, whose options would be lost. eval_model.py scores such a file in "
        "--data_path. For a chat, name the question and its options with --question_fields, and give --answer_field"
    )


class Layout(NamedTuple):
    needs: list[tuple[str, ...]]  # a row must have one key of each group
    read: Callable[[Tracked], Record]
    when: Callable[[Tracked], bool] = lambda _: True  # where the keys alone do not tell

    def fits(self, row: Tracked) -> bool:
        return not any(map(row.keys().isdisjoint, self.needs)) and self.when(row)


# The first that fits a row reads it. Whatever `read` does not take from the row is named by the reader.
LAYOUTS = [
    Layout([keys.CHOSEN], _two_sides),
    Layout([keys.REJECTED_BESIDE_A_CHAT, keys.LISTS + keys.ANSWERS], _chat_and_rejected_answer, _has_rejected_answer),
    Layout([("rejected", "non_preferred_output"), keys.LISTS + keys.ASKS], _two_sides),  # to say what is missing
    Layout([("output",)], _ranked_answers, _is_ranked),
    Layout([keys.GOOD_OR_BAD], _refuse_unpaired, _is_unpaired),
    Layout([keys.LISTS], _listed_chat),
    Layout([keys.STEMS], _refuse_choices, is_multiple_choice),
    Layout([keys.ASKS, keys.ANSWERS], _question_and_answer),
    Layout([("text",)], _document),
]


def is_layout(names: Collection[str]) -> bool:
    """Whether these lower-case column names are the header of a table that can be read."""
    row = named(dict.fromkeys(names, "some text"))
    return any(layout.fits(row) for layout in LAYOUTS)


def parse_record(value: Any) -> Record:
    row = named(value)
    for layout in LAYOUTS:
        if layout.fits(row):
            return layout.read(row)
    raise BadRow(f"expected the keys {EXPECTED}. This row has: {', '.join(list(row)[:10]) or 'none'}. {RENAME}")
