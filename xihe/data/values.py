"""A row's keys and values, taken as they were typed."""

import ast
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from xihe.data.records import BadRow

MAX_ROW_CHARS = 10_000_000
MAX_KEYS_NAMED = 100


class Number(str):
    """A JSON number, still as its text: an answer of 3.10 must not become 3.1."""


class Tracked(dict[str, Any]):
    """An object's fields. It remembers which values were taken, so that the reader can name all the others."""

    __slots__ = ("inner", "taken")

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self.inner: list[tuple[str, Tracked]] = []  # the objects inside it, each with the key that holds it

    def __getitem__(self, key: str) -> Any:
        self.taken.add(key)
        if isinstance(value := super().__getitem__(key), BadRow):  # a spreadsheet's cell that could not be read
            raise value
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def peek(self, key: str) -> Any:
        """The value, without counting it as used."""
        return super().get(key)

    def key_among(self, keys: Iterable[str]) -> str | None:
        return next(filter(self.__contains__, keys), None)

    def first(self, keys: Iterable[str], default: Any = None) -> Any:
        return self[key] if (key := self.key_among(keys)) else default

    def nested(self, value: Any, key: str, what: str = "a row") -> "Tracked":
        """An object inside this one, whose unused keys count as this one's."""
        self.inner.append((key, fields := named(value, what)))
        return fields

    def unused(self) -> Iterator[str]:
        """The keys that hold data and were never taken, such as `category` and `messages.name`."""
        yield from (key for key, value in self.items() if key not in self.taken and holds_data(value))
        for holder, fields in self.inner:
            for key in fields.unused():
                yield f"{holder}.{key}" if holder else key


def unused_note(keys: list[str]) -> str:
    more = f" and {len(keys) - MAX_KEYS_NAMED:,} more" if len(keys) > MAX_KEYS_NAMED else ""
    return f"not using the field(s) {', '.join(key[:60] or '(unnamed)' for key in keys[:MAX_KEYS_NAMED])}{more}"


def holds_data(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    return bool(value) if isinstance(value, list | dict) else value is not None


def named(value: Any, what: str = "a row") -> Tracked:
    """An object's fields. Keys match in any letter case, and a null or pandas' NaN is as good as missing."""
    if isinstance(value, Tracked):
        return value
    if not isinstance(value, dict):
        raise BadRow(f'{what} must be a JSON object, such as {{"key": "..."}}')
    fields = Tracked()
    for key, item in value.items():
        is_missing = item is None or (isinstance(item, float) and math.isnan(item))
        if not is_missing and fields.setdefault(key.strip().lower(), item) != item:
            raise BadRow(f"the key {key!r} appears twice with different values")
    return fields


def as_text(value: Any, name: str) -> str:
    if isinstance(value, BadRow):  # a spreadsheet's cell that could not be read
        raise value
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        found = {type(None): "missing or null", list: "a list", dict: "an object"}.get(type(value), repr(value))
        raise BadRow(f'"{name}" must be text, but is {found}')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f'"{name}" holds half of a character ({value[error.start]!a}). Remove it') from None
    return str(value)


def as_passage(value: Any, name: str) -> str:
    """A text, or a list of texts joined by lines."""
    if isinstance(value, list) and all(type(text) is str for text in value):
        value = "\n".join(value)
    if isinstance(value, list | dict):
        raise BadRow(
            f'"{name}" must be text or a list of texts. For a chat, give --question_fields and --answer_field: '
            f"{name} becomes JSON text if it is among them, and is left out if not"
        )
    return as_text(value, name)


def _decoded(text: str) -> Any:
    """JSON, or a list or dict as Python prints it, which is how pandas saves one in a table."""
    try:
        return json.loads(text)
    except ValueError:
        with suppress(ValueError, SyntaxError, MemoryError):
            data = ast.literal_eval(text.strip())
            if "".join(repr(data).split()) == "".join(text.split()):  # Python would read NumPy's ['a' 'b'] as ['ab']
                return json.loads(json.dumps(data))
        raise


def as_json(value: Any, name: str) -> Any:
    """Plain JSON data, whether it was given so or inside a string, as tables and many sets give it."""

    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: plain(inner) for key, inner in item.items()}
        return (
            [plain(inner) for inner in item]
            if isinstance(item, list)
            else json.loads(item)
            if type(item) is Number
            else item
        )

    try:
        data = _decoded(value) if isinstance(value, str) else plain(value)
        as_text(json.dumps(data, ensure_ascii=False), name)
    except (ValueError, TypeError, RecursionError) as error:
        raise BadRow(f'"{name}" is not valid JSON ({error})') from None
    return data


def as_json_text(value: Any, name: str) -> str:
    """An object or a list on one line, with its numbers as they were typed."""

    def write(item: Any) -> str:
        if isinstance(item, dict):
            return "{" + ", ".join(f"{write(str(key))}: {write(inner)}" for key, inner in item.items()) + "}"
        if isinstance(item, list):
            return f"[{', '.join(map(write, item))}]"
        return str(item) if isinstance(item, Number) else json.dumps(item, ensure_ascii=False, allow_nan=False)

    try:
        return as_text(write(value), name)
    except (ValueError, TypeError, RecursionError) as error:
        raise BadRow(f'"{name}" is not valid JSON ({error})') from None
