"""The layouts that data sets come in, all turned into a Document, a Chat or a Pair."""

from collections.abc import Collection
from typing import Any, NamedTuple

from xihe.data.messages import build_chat, is_message, read_messages, reasoning_of
from xihe.data.records import BadRow, Chat, Document, Pair, Record, Role, Turn
from xihe.data.values import as_json, as_json_text, as_text, named

_LISTS = ("conversations", "messages", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "questions", "query", "q", "问题", "标准问题", "问")
_CONTEXTS = ("input", "context")  # follow the question on a new line, or are the question if there is none
_ANSWERS = ("output", "completion", "answer", "answers", "response", "a", "答案", "标准答案", "回答", "答")
_SIDES = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
EXPECTED = (
    "text; messages; question and answer (问题, 答案); instruction and output; prompt and completion; "
    "or chosen and rejected"
)
RENAME = "Name other fields with --question_fields and --answer_field, or convert the file with prepare_hf.py"


def is_layout(names: Collection[str]) -> bool:
    """Whether a table with these lower-case column names can be read."""
    has_question, has_answer = (any(key in names for key in keys) for keys in ((*_QUESTIONS, "input"), _ANSWERS))
    return (has_question and has_answer) or any(key in names for key in ("text", "chosen", *_LISTS))


def split_row(row: Any) -> list[Any]:
    """Self-Instruct gives one instruction with several `instances`, each of which is a chat."""
    if not isinstance(row, dict) or "instances" not in (fields := named(row)):
        return [row]
    if not isinstance(instances := fields.pop("instances"), list) or not instances:
        raise BadRow('"instances" must be a list of objects, each with an "output"')
    return [fields | named(instance, "an instance") for instance in instances]


def parse_record(value: Any) -> Record:
    row = named(value)
    if any(key in row for keys in _SIDES for key in keys) or isinstance(row.get("output"), list):
        return _pair(row)
    if "text" not in row and (row.get("label") is False or row.keys() >= {"label", "completion"}):
        raise BadRow('this is unpaired preference data (an answer and a "label", as for KTO), not a chat or a pair')
    if key := next((key for key in _LISTS if key in row), None):
        messages = read_messages(row[key], key)
        if answer_key := messages and messages[-1].role == "user" and _one_of(row, _ANSWERS):
            messages += _answer(row, answer_key)
        return _answered(build_chat(row, messages))
    asks = any(key in row for key in (*_QUESTIONS, "input"))
    if asks and (row.get("choices") or row.get("options") or row.keys() >= {"a", "b"}):
        raise BadRow("this is a multiple-choice question, whose options would be lost. Join them with prepare_hf.py")
    if answer_key := asks and _one_of(row, _ANSWERS):
        return _answered(build_chat(row, [*_question(row), *_answer(row, answer_key)]))
    if "text" in row:
        source = row.get("source")
        return Document(as_text(row["text"], "text"), source if isinstance(source, str) else "")
    raise BadRow(f"expected the keys {EXPECTED}. This row has: {', '.join(list(row)[:10]) or 'none'}. {RENAME}")


def _one_of(row: dict[str, Any], keys: Collection[str]) -> str | None:
    present = [key for key in keys if key in row]
    filled = [key for key in present if row[key] != ""]
    if rival := next((key for key in filled if row[key] != row[filled[0]]), None):
        raise BadRow(f'the row has both "{filled[0]}" and "{rival}". Choose with --question_fields and --answer_field')
    return next(iter(filled or present), None)


def _answered(chat: Chat) -> Chat:
    if not any(turn.role == "assistant" for turn in chat.turns):
        raise BadRow("the chat has no assistant turn")
    return chat


def _as_messages(value: Any, key: str, role: Role) -> list[Turn]:
    """Text, a message, or a list of messages. Any other object stands for its JSON text."""
    if isinstance(value, dict) and not is_message(value):
        return [Turn(role, as_json_text(value, key))]
    if isinstance(value, list | dict):
        return read_messages(value if isinstance(value, list) else [value], key)
    return [Turn(role, as_text(value, key))]


def _answer(row: dict[str, Any], key: str) -> list[Turn]:
    if isinstance(row[key], str) and row[key].strip():
        return [Turn("assistant", as_text(row[key], key), reasoning_of(row).strip())]
    return _as_messages(row[key], key, "assistant")


def _question(row: dict[str, Any]) -> list[Turn]:
    """The row's question and earlier turns, as messages. Empty if it has none."""
    key = _one_of(row, _QUESTIONS)
    if key and isinstance(row[key], list):
        return read_messages(row[key], key)
    history = (
        as_json(row["history"], "history") if isinstance(row.get("history") or [], str) else row.get("history") or []
    )
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow('"history" must be a list of [question, answer] pairs')
    roles: tuple[Role, Role] = ("user", "assistant")
    earlier = [Turn(role, as_text(text, "history")) for pair in history for role, text in zip(roles, pair, strict=True)]
    parts = [as_text(row[name], name) for name in (key, *_CONTEXTS) if name and name in row]
    return [*earlier, Turn("user", "\n".join(part for part in parts if part.strip()))] if parts else []


def _pair(row: dict[str, Any]) -> Pair:
    if keys := next((keys for keys in _SIDES if any(key in row for key in keys)), None):
        sides = [_as_messages(row.get(key), key, "assistant") for key in keys]
    elif len(ranked := row["output"]) >= 2:  # best first
        sides = [_as_messages(answer, "output", "assistant") for answer in (ranked[0], ranked[-1])]
    else:
        raise BadRow('"output" must be text, or a list of two or more answers with the best first')
    if isinstance(row.get("input"), dict):  # OpenAI keeps the messages and tools in there
        row = named(row["input"])

    are_whole_chats = all(side and side[0].role in ("system", "user") for side in sides)
    if are_whole_chats and not isinstance(row.get("prompt"), list):  # some sets repeat the question beside them
        shared = []
    else:
        listed = next((key for key in _LISTS if key in row and "prompt" not in row), None)
        shared = read_messages(row[listed], listed) if listed else _question(row)
    chosen, rejected = (build_chat(row, side if side[: len(shared)] == shared else shared + side) for side in sides)
    endings = {tuple(turn.role for turn in chat.turns[-2:]) for chat in (chosen, rejected)}
    if endings - {("user", "assistant"), ("tool", "assistant")}:
        raise BadRow("each side of a pair must end with a question and its answer")
    if chosen.turns[:-1] != rejected.turns[:-1]:
        raise BadRow("the two sides differ before their last answer, so they do not answer the same question")
    return Pair(chosen, rejected)


PROMPT_LAYOUTS = [("prompt",), ("question",), ("instruction",), ("query",), ("问题",)]


class Prompt(NamedTuple):
    chat: Chat  # up to its last answer
    answer: Turn | None = None  # that answer, if the row has one


def parse_prompts(value: Any, by_line: bool) -> list[Prompt]:
    """A chat or a pair, whose last answer may be missing. Or a text, or each of its lines."""
    try:
        record, has_answer = parse_record(value), True
    except BadRow as error:
        try:
            record, has_answer = parse_record(named(value) | {"answer": "to come"}), False
        except BadRow:
            raise error from None
    if isinstance(record, Document):
        texts = map(str.strip, record.text.splitlines()) if by_line else [record.text]
        return [Prompt(Chat((Turn("user", text),))) for text in texts if text.strip()]
    chat, answer = record.parts[0].split_last_answer()
    return [Prompt(chat, answer if has_answer else None)]
