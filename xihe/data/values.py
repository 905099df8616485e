"""A row's keys and values, taken as they were typed."""

import json
from typing import Any

from xihe.data.records import BadRow

MAX_ROW_CHARS = 10_000_000


class Number(str):
    """A JSON number, still as its text: an answer of 3.10 must not become 3.1."""


def named(value: Any, what: str = "a row") -> dict[str, Any]:
    """An object's fields. Keys match in any letter case, and a null is as good as missing."""
    if not isinstance(value, dict):
        raise BadRow(f'{what} must be a JSON object, such as {{"key": "..."}}')
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if item is not None and fields.setdefault(key.strip().lower(), item) != item:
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
        data = json.loads(value) if isinstance(value, str) else plain(value)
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
