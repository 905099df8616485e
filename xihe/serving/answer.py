"""From a reply's tokens to what a client may see: whole characters, no stop string, and tool calls as data."""

import json
import re
import uuid
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

from xihe.data.tokenizer import Tokenizer

_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>", re.DOTALL)


class Cutter:
    """Passes text on up to the first marker. An ending that may grow into one is held until it is known not to."""

    def __init__(self, markers: Sequence[str]) -> None:
        self.markers, self.held, self.found = markers, "", False

    def feed(self, piece: str) -> str:
        text = self.held + piece
        if places := [text.index(marker) for marker in self.markers if marker in text]:
            self.found, cut = True, min(places)
        else:
            starts = (at for at in range(len(text)) if any(marker.startswith(text[at:]) for marker in self.markers))
            cut = next(starts, len(text))
        self.held = text[cut:]
        return text[:cut]


def take_calls(text: str, tools: Collection[str]) -> tuple[str, list[dict[str, Any]]]:
    """Undo chatml.py's Hermes form. A call that is malformed, cut short or to an unknown tool stays in the text."""
    calls = []

    def take(found: re.Match[str]) -> str:
        try:
            call = json.loads(found[1])
            name, arguments = call["name"], call.get("arguments", {})
            if name not in tools or not isinstance(arguments, dict):
                return found[0]
            function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
        except (ValueError, TypeError, KeyError, RecursionError):
            return found[0]
        calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
        return ""

    return _CALL.sub(take, text), calls


class Answer:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], tools: Collection[str]) -> None:
        self._unread: deque[int] = deque()
        self._pieces = tokenizer.stream(iter(self._unread.popleft, None))
        self._at_stop = Cutter(stops)
        self._at_call = Cutter(["\n<tool_call>", "<tool_call>"] if tools else [])
        self._tools = tools
        self.tokens = 0
        self.calls: list[dict[str, Any]] = []
        self.finish: str | None = None

    def add(self, token: int, finish: str | None) -> str:
        """The text that may now be shown. `finish` is the model's own reason, if this token is its last."""
        self.tokens += 1
        self._unread.append(token)
        text = self._at_stop.feed(next(self._pieces))
        if self._at_stop.found:
            finish = "stop"
        elif finish:
            text += self._at_stop.held
        text = self._at_call.feed(text)
        if finish:
            rest, self.calls = take_calls(self._at_call.held, self._tools)
            text += rest
            self.finish = "tool_calls" if self.calls and finish == "stop" else finish
        return text
