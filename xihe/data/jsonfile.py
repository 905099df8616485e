"""Stream the rows of a JSONL file or a JSON array, each with its line number."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from xihe.base.errors import UserError
from xihe.data.records import Row
from xihe.data.values import MAX_ROW_CHARS, Number

_TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARS:,} characters. Split it into several rows"
_NOT_UTF8 = "the text is not valid UTF-8. Save the file as UTF-8"
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # how surrogateescape marks a byte that it could not decode
_GAP = re.compile(r"[\s,]*")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of a repeated key, json would silently keep the last value only."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} appears twice with different values")
    return fields


_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, object_pairs_hook=_without_repeats, strict=False)


def json_rows(raw: Any, path: Path) -> Iterator[Row]:
    """The content decides between JSONL and an array, whatever the file is called."""
    text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]), errors="surrogateescape")
    head = text.read(4096).lstrip()
    text.seek(0)
    spans_lines = re.match(r"\[|\{[ \t]*\n", head)
    yield from _array_rows(text, path) if spans_lines else _line_rows(text)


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


def _array_rows(text: TextIO, path: Path, chunk_size: int = 1 << 20) -> Iterator[Row]:
    """Decode one element at a time from a sliding buffer. Broken syntax is fatal: no next row can be found."""
    buffer, at, line, inside = "", 0, 1, False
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
            return
        if buffer[at] == ("]" if inside else "["):
            inside, at = not inside, at + 1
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
