"""Each scorer takes an answer and its reference, and gives 1 for right, 0 for wrong, or for `f1` a share."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_HAN = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # written without spaces
_UNSIGNED = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A hyphen after a word or a number is no minus, as in "3-5" or "COVID-19".
_NUMBER = re.compile(rf"(?P<minus>(?<![A-Za-z0-9)\]%])-[$¥€£]?)?(?P<top>{_UNSIGNED})(?:/(?P<bottom>\d+))?", re.ASCII)
_MARKS = "\u0300-\u036f\u0900-\u0963\u0970-\u0e7f"  # accents and vowel signs, which are no letters to `re`
_WORD = re.compile(rf"[{_HAN}]|(?<![\w)])-\d+(?:\.\d+)*|\d+(?:\.\d+)+|(?:[^\W{_HAN}]|[{_MARKS}])+(?:\+\+|#)?")
_MAX_DIGITS = 100
_ROUNDED_FROM = 5  # a reference with this many decimals was rounded, as 0.33333 for a third


def without_reasoning(text: str) -> str:
    """What follows a <think> block. One that is never closed leaves no answer."""
    text = text.rpartition("</think>")[2]
    return "" if text.lstrip().startswith("<think>") else text.strip()


def normalize(text: str) -> str:
    """Letter case, full-width forms, spacing and a final full stop do not count. Signs and inner punctuation do."""
    parts = re.split("([²³¹⁰-₎¼-¾])", without_reasoning(text))  # NFKC would make 10² into 102
    text = "".join(part if index % 2 else unicodedata.normalize("NFKC", part) for index, part in enumerate(parts))
    text = re.sub(rf"(?<=[{_HAN}]) | (?=[{_HAN}])", "", " ".join(re.sub("[−–]", "-", text).casefold().split()))
    return text.rstrip(".。! ") or text


def exact_match(answer: str, reference: str) -> float:
    return float(normalize(answer) == normalize(reference))


def words(text: str) -> list[str]:
    """Each Chinese character counts as one."""
    return _WORD.findall(normalize(text))


def f1(answer: str, reference: str) -> float:
    given, wanted = Counter(words(answer)), Counter(words(reference))
    if not given or not wanted:
        return exact_match(answer, reference)
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


def numbers(text: str) -> list[re.Match[str]]:
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", normalize(text))
    return list(_NUMBER.finditer(text))


def last_number(text: str) -> re.Match[str] | None:
    found = numbers(text)
    return found[-1] if found and len(found[-1][0]) <= _MAX_DIGITS else None


def _value(number: re.Match[str]) -> Fraction | None:
    top, bottom = Fraction(number["top"].replace(",", "")), int(number["bottom"] or 1)
    return (-top if number["minus"] else top) / bottom if bottom else None


def number_match(answer: str, reference: str) -> float:
    """By the last number of each, so 1,200 is 1200.0 and 1/2 is 0.5. A rounded reference is held to 4 decimals."""
    given, wanted = last_number(answer), last_number(reference)
    if not given or not wanted or (ours := _value(given)) is None or (theirs := _value(wanted)) is None:
        return 0.0
    was_rounded = len(wanted["top"].partition(".")[2]) >= _ROUNDED_FROM and abs(theirs) >= Fraction(1, 100)
    return float(ours == theirs or (was_rounded and abs(ours - theirs) <= Fraction(5, 10**5)))


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return fields


def parse_json(text: str) -> dict[str, Any] | list[Any] | None:
    """The object or list that is the whole text, or the whole of its one code block."""
    text = without_reasoning(text)
    if len(blocks := re.findall(r"```(?:json)?(.*?)```", text, re.DOTALL | re.IGNORECASE)) == 1 and text[0] not in "{[":
        text = blocks[0]
    try:
        value = json.loads(text, parse_float=Decimal, object_pairs_hook=_unique_keys)
    except (ValueError, RecursionError, ArithmeticError):
        return None
    return value if isinstance(value, dict | list) else None


def same_json(first: Any, second: Any) -> bool:
    """Python's == would take true for 1."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_json(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_json, first, second))
    return isinstance(first, bool) == isinstance(second, bool) and first == second


def json_match(answer: str, reference: str) -> float:
    """The same data, whatever the spacing and the order of keys."""
    wanted = parse_json(reference)
    return float(wanted is not None and same_json(parse_json(answer), wanted))


def json_fields(answer: str, reference: str) -> dict[str, bool]:
    """Whether each field is right. One that the answer invents is wrong."""
    given, wanted = (value if isinstance(value, dict) else {} for value in map(parse_json, (answer, reference)))
    return {key: key in given and key in wanted and same_json(given[key], wanted[key]) for key in wanted | given}


SCORERS: dict[str, Callable[[str, str], float]] = {
    "json_match": json_match,
    "number_match": number_match,
    "exact_match": exact_match,
    "f1": f1,
}
