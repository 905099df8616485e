"""How a multiple-choice row is put to a model. A benchmark's own layout gets the prompt of lm-eval's task for it."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from xihe.base.errors import UserError
from xihe.data import keys
from xihe.data.choices import answer_number, read_options, right_option, with_stem
from xihe.data.formats import read_rows
from xihe.data.records import BadRow
from xihe.data.values import Tracked, as_passage, as_text, named

_CONNECTORS = {"cause": ("because", "因为"), "effect": ("therefore", "所以")}


class Question(NamedTuple):
    text: str  # as the file has it
    prompt: str
    options: list[str]  # each follows the prompt after a space, as in lm-eval
    answer: int = 0


def _text(row: Tracked, key: str) -> str:
    if not (text := as_text(row.get(key), key)).strip():
        raise BadRow(f'"{key}" is empty')
    return text


def _is_chinese(text: str) -> bool:
    return bool(re.search("[\u4e00-\u9fff]", text))


def _ask(row: Tracked, text: str, question: str, cue: str, by_letter: bool, title: str = "") -> Question:
    """A passage comes first, since the cue must follow the question."""
    texts = read_options(row).texts
    passages = [as_passage(row[key], key).strip() for key in (*keys.PASSAGES, "article") if key in row]
    letters = list(ascii_uppercase[: len(texts)])
    listed = [f"{letter}. {option}" for letter, option in zip(letters, texts, strict=True)] if by_letter else []
    prompt = "\n".join([*filter(None, passages), question, *listed, cue])
    return Question(text, title + prompt, letters if by_letter else texts)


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
    return Question(text.strip(), prompt, list(map(clean, options.texts)))


def _copa(row: Tracked, style: str) -> Question:
    """Premise and option become one sentence."""
    text, kind = _text(row, "premise").strip(), _text(row, "question").strip().lower()
    if kind not in _CONNECTORS:
        raise BadRow(f'"question" must be one of {", ".join(_CONNECTORS)}, but is {kind!r:.40}')
    options = [option[0].lower() + option[1:] for option in read_options(row).texts]
    return Question(text, f"{text.rstrip('.。')} {_CONNECTORS[kind][_is_chinese(text)]}", options)


# The first whose keys a row has puts its question.
_LAYOUTS: list[tuple[set[str], Callable[[Tracked, str], Question]]] = [
    ({"premise", "choice1", "choice2"}, _copa),
    ({"ctx", "endings"}, _hellaswag),
    ({"ctx_a", "endings"}, _hellaswag),
    ({"question", "choices", "answerkey"}, _arc),
    ({"question", "choices", "answer"}, _mmlu),
    (set(), _general),
]
_FROM_ZERO = [{"question", "choices", "answer", "subject"}, {"ctx", "endings"}, {"ctx_a", "endings"}]  # MMLU, HellaSwag


def parse_question(value: Any, style: str, first: int | None = None) -> Question:
    """`first` is the number that the file gives its first option, if the file shows it."""
    row = with_stem(named(value))
    ask = next(ask for needs, ask in _LAYOUTS if needs <= row.keys())
    if first is None and ask is _copa:  # whose choice1 has the label 0
        first = 0
    return ask(row, style)._replace(answer=right_option(row, read_options(row), first))


def first_number(path: Path) -> int | None:
    """Whether a file's answers count from 0 or from 1. None if it does not show, and each row can do without."""
    shown: dict[int, str] = {}  # each start, with the first row that shows it
    unclear = ""
    for place, value, _ in read_rows(path):
        with suppress(BadRow):  # it is named when the questions are read
            options = read_options(row := with_stem(named(value)))
            if (number := answer_number(row, options)) in (0, len(options.texts)):
                shown.setdefault(1 if number else 0, f"{place} has the answer {number}")
            elif number and "1" not in options.labels and not any(needs <= row.keys() for needs in _FROM_ZERO):
                unclear = unclear or f"{place}: the answer {number}"
    if len(shown) == 2:
        raise UserError(f"{path} counts options both from 0 ({shown[0]}) and from 1 ({shown[1]}). Correct one of them")
    if unclear and not shown:
        raise UserError(
            f"{path}, {unclear} may count the options from 0 or from 1, and no readable answer is 0 or the number "
            "of options. Give the answers as letters: A for the first option"
        )
    return next(iter(shown), None)
