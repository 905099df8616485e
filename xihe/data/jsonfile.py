"""Stream the rows of a JSONL file or a JSON array, each with its line number."""

import io
import json
import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from xihe.base.errors import UserError
from xihe.data.keys import WRAPPERS
from xihe.data.layouts import is_layout
from xihe.data.records import Note, Row
from xihe.data.values import MAX_ROW_CHARS, Number, holds_data, unused_note

_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split it into several rows"
_NOT_UTF8 = "the text is not valid UTF-8. Save the file as UTF-8"
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # how surrogateescape marks a byte that it could not decode
_GAP = re.compile(r"[\s,]*")
_MEMBER = re.compile(r'\s*[{,]\s*"([^"]*)"\s*:\s*')  # of an object, up to its value
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*\{")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of a repeated key, json would silently keep the last value only."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:  # NaN does not equal itself
            raise ValueError(f"the key {key!r} appears twice with different values")
    return fields


_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, object_pairs_hook=without_repeats, strict=False)


def json_rows(raw: Any, path: Path, note: Note = lambda _: None) -> Iterator[Row]:
    """The content decides between JSONL, an array, and an array in a wrapper, whatever the file is called."""
    text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors="surrogateescape")
    head = text.read(1 << 16)
    opening = _wrapper_opening(head)
    is_wrapped = opening and _is_a_wrapper(head + text.read(MAX_ROW_CHARS))
    text.seek(0)
    if is_wrapped:
        yield from _wrapped_rows(text, path, text.read(len(opening)), note)
    else:
        spans_lines = re.match(r"\s*(\[|\{[ \t]*\n)", head)
        yield from _array_rows(text, path) if spans_lines else _line_rows(text)


def _wrapper_opening(head: str) -> str:
    """Of {"version": 1, "data": [{...}]}, all that comes before the array. Empty for a file that opens otherwise."""
    at = 0
    with suppress(ValueError, RecursionError):
        while member := _MEMBER.match(head, at):
            if member[1].lower() in WRAPPERS and _ARRAY_OF_OBJECTS.match(head, member.end()):
                return head[: member.end()]
            at = _DECODER.raw_decode(head, member.end())[1]
    return ""


def _is_a_wrapper(head: str) -> bool:
    """A row may have a key such as "data" too. Then further rows follow it, or its other keys make a layout."""
    try:
        fields, end = _DECODER.raw_decode(head := head.lstrip())
    except (ValueError, RecursionError):
        return True  # longer than a row may be, or broken at a place that reading it will name
    return not head[end:].strip() and not is_layout([key.strip().lower() for key in fields])


def _wrapped_rows(text: TextIO, path: Path, opening: str, note: Note) -> Iterator[Row]:
    after = yield from _array_rows(text, path, line=1 + opening.count("\n"), only_one=True)
    try:
        wrapper = _DECODER.decode(f"{opening}[]{after}{text.read(MAX_ROW_CHARS)}")
    except (ValueError, RecursionError):
        raise UserError(f"{path}: what follows the rows is cut off, too long, or not valid JSON") from None
    if unused := [key for key, value in wrapper.items() if holds_data(value)]:
        note(f"{unused_note(unused)}, outside the rows")


def _explain(error: Exception, source: str) -> str:
    if _BAD_BYTE.search(source):
        return _NOT_UTF8
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). Is it cut off or mistyped?"
    return "the row is nested too deeply" if isinstance(error, RecursionError) else str(error)


def _line_rows(text: TextIO) -> Iterator[Row]:
    number = 0
    while line := text.readline(MAX_ROW_CHARS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARS:
            yield Row(f"line {number}", problem=_TOO_LONG)
            while line and not line.endswith("\n"):
                line = text.readline(MAX_ROW_CHARS)
        # Files joined with `cat` keep their byte-order marks, and rows copied from an array keep their commas.
        elif line := line.removeprefix("\ufeff").strip().removesuffix(","):
            try:
                row = Row(f"line {number}", _DECODER.decode(line), _NOT_UTF8 if _BAD_BYTE.search(line) else None)
            except (ValueError, RecursionError) as error:
                row = Row(f"line {number}", problem=_explain(error, line))
            yield row


def _array_rows(
    text: TextIO, path: Path, chunk_size: int = 1 << 20, line: int = 1, only_one: bool = False
) -> Generator[Row, None, str]:
    """Decode one element at a time from a sliding buffer. Broken syntax is fatal: no next row can be found.

    With `only_one`, it stops where the first array closes, and returns what it has read beyond that.
    """
    buffer, at, inside = "", 0, False
    while True:
        start = _GAP.match(buffer, at).end()  # type: ignore[union-attr]  # the pattern matches everywhere
        line += buffer.count("\n", at, start)
        at = start
        if at == len(buffer):
            buffer, at = text.read(chunk_size), 0
            if buffer:
                continue
            if inside:
                raise UserError(f"{path}, line {line}: the file ends before the array's closing ]. Is it cut off?")
            return ""
        if buffer[at] == ("]" if inside else "["):
            inside, at = not inside, at + 1
            if only_one and not inside:
                return buffer[at:]
            continue
        try:
            value, end = _DECODER.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            pending = len(buffer) - at
            if pending <= MAX_ROW_CHARS and (more := text.read(max(chunk_size, pending))):
                buffer, at = buffer[at:] + more, 0  # the element may go on in the next chunk
                continue
            stop = error.pos if isinstance(error, json.JSONDecodeError) else at
            unfinished = stop >= len(buffer) - 8 or "Unterminated" in str(error)
            problem = _TOO_LONG if pending > MAX_ROW_CHARS and unfinished else _explain(error, buffer[at : stop + 1])
            line += buffer.count("\n", at, stop)
            raise UserError(f"{path}, line {line}: {problem}") from None
        if end - at > MAX_ROW_CHARS:
            yield Row(f"line {line}", problem=_TOO_LONG)
        else:
            yield Row(f"line {line}", value, _NOT_UTF8 if _BAD_BYTE.search(buffer, at, end) else None)
        line += buffer.count("\n", at, end)
        at = end
