"""How a multiple-choice row is put to a model. A benchmark's own layout gets the prompt of lm-eval's task for it."""

import re
from collections.abc import Callable
from string import ascii_uppercase
from typing import Any, NamedTuple

from xihe.data import keys
from xihe.data.choices import Options, read_options, right_option, with_stem
from xihe.data.records import BadRow
from xihe.data.values import Tracked, as_text, named

_CONNECTORS = {"cause": ("because", "因为"), "effect": ("therefore", "所以")}


class Question(NamedTuple):
    text: str  # as the file has it
    prompt: str
    options: list[str]  # each follows the prompt after a space, as in lm-eval
    answer: int


def _text(row: Tracked, key: str) -> str:
    if not (text := as_text(row.get(key), key)).strip():
        raise BadRow(f'"{key}" is empty')
    return text


def _is_chinese(text: str) -> bool:
    return bool(re.search("[\u4e00-\u9fff]", text))


def _ask(row: Tracked, text: str, question: str, cue: str, by_letter: bool, title: str = "") -> Question:
    """A passage comes first, since the cue must follow the question."""
    options = read_options(row)
    answer, texts = right_option(row, options), options.texts
    passages = [as_text(row[key], key).strip() for key in (*keys.PASSAGES, "article") if key in row]
    letters = list(ascii_uppercase[: len(texts)])
    listed = [f"{letter}. {option}" for letter, option in zip(letters, texts, strict=True)] if by_letter else []
    prompt = "\n".join([*filter(None, passages), question, *listed, cue])
    return Question(text, title + prompt, letters if by_letter else texts, answer)


def _general(row: Tracked, style: str) -> Question:
    """As for CMMLU and C-Eval. An input follows the question, as in a chat."""
    key = row.key_among(keys.STEMS) or "question"
    text = _text(row, key).strip()
    more = as_text(row.get("input", ""), "input").strip() if key != "input" else ""
    question = f"{text}\n{more}".strip()
    return _ask(row, text, question, "答案：" if _is_chinese(text) else "Answer:", style == "letter")


def _mmlu(row: Tracked, style: str) -> Question:
    text, subject = _text(row, "question").strip(), as_text(row.get("subject", ""), "subject").replace("_", " ")
    title = f"The following are multiple choice questions (with answers) about {subject}.\n\n" if subject else ""
    return _ask(row, text, text, "Answer:", style != "text", title)


def _arc(row: Tracked, style: str) -> Question:
    text = _text(row, "question")
    return _ask(row, text.strip(), f"Question: {text}", "Answer:", style == "letter")


def _hellaswag(row: Tracked, style: str) -> Question:
    """Each ending continues the text. Brackets are left from the WikiHow pages that a part of it came from."""

    def clean(text: str) -> str:
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    if "ctx_a" in row:
        row.get("ctx")  # it is the two halves joined
        text = f"{_text(row, 'ctx_a')} {as_text(row.get('ctx_b', ''), 'ctx_b').capitalize()}"
    else:
        text = _text(row, "ctx")
    activity, options = as_text(row.get("activity_label", ""), "activity_label"), read_options(row)
    prompt = clean(f"{activity}: {text}" if activity else text)
    return Question(text.strip(), prompt, list(map(clean, options.texts)), right_option(row, options))


def _copa(row: Tracked, style: str) -> Question:
    """Premise and option become one sentence."""
    text, kind = _text(row, "premise").strip(), _text(row, "question").strip().lower()
    if kind not in _CONNECTORS:
        raise BadRow(f'"question" must be one of {", ".join(_CONNECTORS)}, but is {kind!r:.40}')
    options = [option[0].lower() + option[1:] for option in read_options(row).texts]
    answer = right_option(row, Options(options, ["0", "1"]))
    return Question(text, f"{text.rstrip('.。')} {_CONNECTORS[kind][_is_chinese(text)]}", options, answer)


# The first whose keys a row has puts its question.
_LAYOUTS: list[tuple[set[str], Callable[[Tracked, str], Question]]] = [
    ({"premise", "choice1", "choice2"}, _copa),
    ({"ctx", "endings"}, _hellaswag),
    ({"ctx_a", "endings"}, _hellaswag),
    ({"question", "choices", "answerkey"}, _arc),
    ({"question", "choices", "answer"}, _mmlu),
    (set(), _general),
]


def parse_question(value: Any, style: str) -> Question:
    row = with_stem(named(value))
    return next(ask(row, style) for needs, ask in _LAYOUTS if needs <= row.keys())
