"""Multiple-choice rows: their options and the right one, wherever a data set keeps them."""

import re
import unicodedata
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from string import ascii_uppercase
from typing import Any, NamedTuple

from xihe.data import keys
from xihe.data.records import BadRow
from xihe.data.values import Number, Tracked, as_json, as_text, holds_data, named

_NUMBERS = [str(number) for number in range(27)]
_CHINESE_LABELS = str.maketrans("一二三四五六七八九甲乙丙丁戊", "123456789ABCDE")


class Options(NamedTuple):
    texts: list[str]
    labels: list[str]  # what the row calls them, such as A and B. Empty for a plain list


def _plain(name: str) -> str:
    """So that "Option (a)", "option_a" and a full-width Ａ all match."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).upper()


@lru_cache(256)  # a file's rows have the same keys
def _option_columns(names: tuple[str, ...]) -> dict[str, str]:
    """From each label to its column, where there are two or more, such as option_a and option_b."""
    columns = {_plain(name).translate(_CHINESE_LABELS): name for name in names}
    for prefix in map(str.upper, keys.LETTER_PREFIXES + keys.OPTION_PREFIXES):
        series = (
            [ascii_uppercase] if prefix.lower() in keys.LETTER_PREFIXES else [ascii_uppercase, _NUMBERS, _NUMBERS[1:]]
        )
        for labels in series:
            found = {label: columns.get(prefix + label) or columns.get(label + prefix, "") for label in labels}
            if len(run := list(takewhile(found.get, labels))) > 1:
                return {label: found[label] for label in run}
    return {}


def with_stem(row: Tracked) -> Tracked:
    """The original ARC files keep the options inside the question. This moves them up."""
    question = row.peek("question")
    if isinstance(question, dict) and (inner := named(question)).keys() >= {"stem", "choices"}:
        row.update(inner, question=inner["stem"])
        del row["stem"]
    return row


def is_multiple_choice(row: Tracked) -> bool:
    if not row.key_among(keys.STEMS):
        return False
    columns = _option_columns(tuple(with_stem(row))).values()
    filled = [
        name for name in (*keys.OPTION_LISTS, *columns) if holds_data(value := row.peek(name)) and value is not False
    ]
    return any(name in columns or _are_options(row, name) for name in filled)


def _are_options(row: Tracked, key: str) -> bool:
    """Whether the key holds answers to choose from, readable or not. Ollama's "options" are settings."""
    given = row.peek(key)
    with suppress(BadRow):
        given = _unpacked(given, key)
    if isinstance(given, dict):
        names = tuple(map(_plain, given))
        return "TEXT" in names or bool(_option_columns(names)) or {len(name) for name in names} == {1}
    if isinstance(given, list) and len(given) > 1:
        return True
    answer = str(row.peek(row.key_among(keys.ANSWERS) or "answer") or "").strip()
    return len(answer) < 2 or answer in str(given) or bool(re.search(r"\bA\W.{1,500}B\W", str(given), re.DOTALL))


def _unpacked(given: Any, key: str) -> Any:
    """A table's cell holds a list as text."""
    return as_json(given, key) if isinstance(given, str) and given.lstrip().startswith(("[", "{")) else given


def read_options(row: Tracked) -> Options:
    if columns := _option_columns(tuple(row)):
        labels, values = list(columns), [row[name] for name in columns.values()]
        while len(values) > 2 and not holds_data(values[-1]):  # a row with fewer options than its table
            del labels[-1], values[-1]
        names = list(columns.values())
    elif key := next((key for key in keys.OPTION_LISTS if holds_data(row.peek(key))), None):
        values, labels = _listed(row, key)
        names = [f"{key}[{at}]" for at in range(len(values))]
    else:
        raise BadRow("the question has no options")
    texts = [as_text(value, name) for value, name in zip(values, names, strict=False)]
    if empty := next((name for text, name in zip(texts, names, strict=False) if not text.strip()), None):
        raise BadRow(f'"{empty}" is empty')
    return Options([text.strip() for text in texts] if columns else texts, labels)  # lm-eval trims none in a list


def _listed(row: Tracked, key: str) -> tuple[list[Any], list[str]]:
    """["x", "y"], {"A": "x", ...}, {"text": [...], "label": [...]} or [{"text": "x", "label": "A"}, ...]."""
    given = _unpacked(row[key], key)
    values: Any = given
    labels: Any = []
    if isinstance(given, dict) and "text" in named(given):
        values, labels = (lists := row.nested(given, key))["text"], lists.get("label", [])
    elif isinstance(given, dict):
        labels = [label for label, text in given.items() if text is not None]
        values = [given[label] for label in labels]
    elif isinstance(given, list) and all(isinstance(option, dict) for option in given):
        options = [row.nested(option, key) for option in given]
        values = [option.get("text") for option in options]
        labels = [option["label"] for option in options if "label" in option]
    if not isinstance(values, list) or not 2 <= len(values) <= len(ascii_uppercase):
        raise BadRow(f'"{key}" must list 2 to 26 options, such as ["yes", "no"]. Or give each a column: A, B, ...')
    if not isinstance(labels, list) or len(labels) not in (0, len(values)):
        raise BadRow(f'"{key}" must have one label for each option')
    return values, [_plain(as_text(label, "label")) for label in labels]


class _Answer(NamedTuple):
    key: str
    typed: str
    label: str  # as a label is spelt
    by_text: list[int]  # the options that have it as their text
    may_count: bool  # whether a number here would be the option's place


def _answer(row: Tracked, options: Options) -> _Answer:
    key = row.key_among(keys.RIGHT_OPTION + keys.RIGHT_LABEL) or "answer"
    value, count = row.get(key), len(options.texts)
    typed = as_text(value, key).strip()
    # A Chinese keyboard types a full-width Ａ, and pandas writes 1 as 1.0.
    label = unicodedata.normalize("NFKC", typed).strip("().、 ").removesuffix(".0").upper()
    is_a_place = isinstance(value, int | float | Number) and not options.labels
    by_text = [] if is_a_place else [at for at, text in enumerate(options.texts) if text.strip() == typed]
    is_numbered = options.labels in ([], _NUMBERS[:count], _NUMBERS[1 : count + 1])
    is_lettered = options.labels == list(ascii_uppercase[:count])
    return _Answer(key, typed, label, by_text, is_numbered or (is_lettered and key in keys.RIGHT_LABEL))


def answer_number(row: Tracked, options: Options) -> int | None:
    """The right option's place, counted from 0 or from 1, if that is how the row gives it."""
    key, _, label, by_text, may_count = _answer(row, options)
    is_text = by_text and key in keys.RIGHT_OPTION
    return int(label) if may_count and not is_text and label in _NUMBERS[: len(options.texts) + 1] else None


def right_option(row: Tracked, options: Options, first: int | None) -> int:
    """The row gives its label, its text or its place. Places start at `first`, or else as the labels do, or at 0."""
    key, typed, label, by_text, may_count = _answer(row, options)
    count = len(options.texts)
    labels = options.labels or _NUMBERS[:count]
    if first is not None and may_count and label.isdigit():
        labels = _NUMBERS[first : first + count]
    by_label = {name: at for names in (ascii_uppercase[:count], labels) for at, name in enumerate(names)}
    if label not in by_label:
        if by_text:
            return by_text[0]
        raise BadRow(f'"{key}" must be one of {", ".join(labels)}, but is {typed!r:.40}')
    if by_text and by_label[label] not in by_text and key in keys.RIGHT_OPTION and not typed.isupper():
        raise BadRow(f"\"{key}\" is {typed!r}, which is one option's text and another's label. Give a capital letter")
    return by_label[label]
