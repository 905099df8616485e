"""Refuse a JSON schema of which llguidance would ignore a part, or on which it would hang or overflow its stack."""

import json
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, NoReturn
from urllib.parse import quote, unquote

from xihe.base.errors import UserError

MAX_DEPTH = 64  # this and MAX_PARTS count each $ref as if it were written out
MAX_PARTS = 20_000
MAX_NAMES = {"properties": 500, "required": 500, "patternProperties": 10}  # compiling takes time in their square
MAX_ITEMS = 10_000  # older versions of llguidance write out each item
MAX_KEY_PATTERNS = 30  # patternProperties in all, since allOf can join them

_BY_NAME = ("properties", "patternProperties")
_NESTING = ("additionalProperties", "items", "prefixItems", "additionalItems", "allOf", "anyOf", "oneOf")
KEYWORDS = {
    *(*_BY_NAME, *_NESTING, "$ref", "type", "enum", "const", "required", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    # These ask nothing of a value.
    *("$schema", "$id", "$defs", "definitions", "$comment", "title", "description", "default", "examples", "example"),
    *("deprecated", "readOnly", "writeOnly", "discriminator", "contentEncoding", "contentMediaType"),
}


def _refuse(place: str, problem: str) -> NoReturn:
    raise UserError(f"the schema cannot be used: at {place[-200:]}, {problem}")


def _check_keywords(schema: dict[str, Any], place: str) -> None:
    for key in schema:
        if key not in KEYWORDS and not key.startswith("x-"):
            like = "".join(f". Is it {one!r}?" for one in get_close_matches(key[:60], KEYWORDS, n=1, cutoff=0.85))
            _refuse(place, f"the keyword {key!r:.60} is not supported{like}")
    for key, limit in MAX_NAMES.items():
        kind = list if key == "required" else dict
        if not isinstance(names := schema.get(key, kind()), kind) or not all(isinstance(one, str) for one in names):
            _refuse(place, f"{key} must be {'a list of names' if kind is list else 'an object'}")
        if len(names) > limit:
            _refuse(place, f"{key} has more than {limit} entries")
    for key in ("minItems", "maxItems"):
        if isinstance(schema.get(key), int) and schema[key] > MAX_ITEMS:
            _refuse(place, f"{key} is above {MAX_ITEMS:,}. Lower it, or leave it out")
    if isinstance(least := schema.get("minProperties"), int | float) and least > max(
        1, len(schema.get("required", []))
    ):
        _refuse(place, "minProperties could be met by repeating a key. Name the keys in required")

    def check_integer(digits: str) -> None:  # llguidance holds numbers as floats
        if abs(int(digits)) > 2**53:
            _refuse(place, f"the number {digits:.40} is too large to be written exactly. Make it a string")

    if "enum" in schema or "const" in schema:
        json.loads(json.dumps([schema.get("enum"), schema.get("const")]), parse_int=check_integer)


def _resolve(root: Any, reference: Any, place: str) -> Any:
    if not isinstance(reference, str) or len(reference) > 1000 or not f"{reference}/".startswith("#/"):
        _refuse(place, f"the $ref {reference!r:.80} is not a place in this schema, such as '#/$defs/name'")
    target = root
    for step in unquote(reference).split("/")[1:]:
        try:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            _refuse(place, f"the $ref {reference!r:.80} leads nowhere")
        _check_id(target, reference)
    return target


def _check_id(part: Any, place: str) -> None:
    if isinstance(part, dict) and isinstance(name := part.get("$id"), str) and not name.startswith("#"):
        _refuse(place, "only the top of a schema may have an $id")  # it would change what a $ref means


def _parts(root: Any, schema: dict[str, Any], place: str) -> Iterator[tuple[Any, str, bool]]:
    """The schemas inside one, with their places, and whether a value must always hold a value of theirs."""
    if "$ref" in schema:
        yield _resolve(root, schema["$ref"], place), unquote(schema["$ref"]), True
    required = set(schema.get("required", [])) if schema.get("type", "object") == "object" else set()
    for key in _BY_NAME:
        for name, part in schema.get(key, {}).items():
            yield part, f"{place}/{key}/{name[:60]}", name in required
    has_items = schema.get("type", "array") == "array" and bool(schema.get("minItems"))
    for key in _NESTING:
        if isinstance(parts := schema.get(key, []), list):
            yield from ((part, f"{place}/{key}/{at}", key == "allOf") for at, part in enumerate(parts))
        else:
            yield parts, f"{place}/{key}", key == "items" and has_items and "prefixItems" not in schema


class SchemaChecker:
    """One for each grammar, so that MAX_PARTS holds for all of its schemas together."""

    def __init__(self) -> None:
        self._parts_left, self._patterns_left = MAX_PARTS, MAX_KEY_PATTERNS
        self._checked: dict[int, Any] = {}  # by id; holding them keeps their ids their own

    def check(self, root: dict[str, Any]) -> None:
        """Each $ref is rewritten as a strict URI, since pydantic leaves Chinese names in it as they are."""

        def visit(schema: Any, place: str, around: list[int], always_around: list[int]) -> None:
            self._parts_left -= 1
            if self._parts_left < 0 or len(around) >= MAX_DEPTH:
                limit = f"{MAX_PARTS:,} parts" if self._parts_left < 0 else f"{MAX_DEPTH} levels"
                raise UserError(f"the schema cannot be used: with each $ref written out, it has more than {limit}")
            if id(schema) in always_around:
                _refuse(place, "the value must hold another of its own kind, so it could never end")
            if isinstance(schema, bool) or id(schema) in around:
                return
            if not isinstance(schema, dict):
                _refuse(place, f'a schema such as {{"type": "string"}} is needed, not {schema!r:.60}')
            if id(schema) not in self._checked:
                self._checked[id(schema)] = schema
                _check_keywords(schema, place)
                self._patterns_left -= len(schema.get("patternProperties", {}))
                if self._patterns_left < 0:
                    _refuse(place, f"patternProperties have more than {MAX_KEY_PATTERNS} entries in all")
                if isinstance(reference := schema.get("$ref"), str):
                    schema["$ref"] = quote(reference, safe="#/$%:")
            if schema is not root:
                _check_id(schema, place)
            for part, inner_place, is_always in _parts(root, schema, place):
                visit(part, inner_place, [*around, id(schema)], [*always_around, id(schema)] if is_always else [])

        visit(root, "#", [], [])
