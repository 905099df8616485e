"""From a reply's tokens to a response: whole characters, no stop string, tool calls as data, in OpenAI's layouts."""

import json
import re
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Collection, Sequence
from typing import Any

from xihe.data.tokenizer import Tokenizer
from xihe.serving.errors import ApiError
from xihe.serving.requests import GenerationRequest

_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>", re.DOTALL)  # Xihe's and Qwen's
_BARE_CALL = re.compile(r'(\{"name".*\})\s*$', re.DOTALL)  # Llama's


class MarkerScanner:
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


def take_calls(text: str, tools: Collection[str], tagged: bool) -> tuple[str, list[dict[str, Any]]]:
    """The rest of the text, and the calls. One that is malformed, cut short or to an unknown tool stays text."""
    calls = []

    def take(found: re.Match[str]) -> str:
        try:
            call = json.loads(found[1])
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            if name not in tools or not isinstance(arguments, dict):
                return found[0]
            function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
        except (ValueError, TypeError, KeyError, RecursionError):
            return found[0]
        calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
        return ""

    return (_CALL if tagged else _BARE_CALL).sub(take, text), calls


class Answer:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], tools: Collection[str]) -> None:
        self._unread: deque[int] = deque()
        self._pieces = tokenizer.stream(iter(self._unread.popleft, None))
        self._at_stop = MarkerScanner(stops)
        self._tagged = not tools or tokenizer.template.tags_calls
        openings = ["\n<tool_call>", "<tool_call>"] if self._tagged else ['{"name"']
        self._at_call = MarkerScanner(openings if tools else [])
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
            rest, self.calls = take_calls(self._at_call.held, self._tools, self._tagged)
            text += rest
            self.finish = "tool_calls" if self.calls and finish == "stop" else finish
        return text


def encode(value: Any) -> bytes:
    """As ASCII, or some clients would take a character such as U+2028 for the end of an event's line."""
    return json.dumps(value).encode()


class Completion:
    """`pieces` is the answer's text. Once it has run out, `answer` holds the rest."""

    def __init__(self, params: GenerationRequest, model: str, prompt_tokens: int, answer: Answer) -> None:
        self.params, self.prompt_tokens, self.answer = params, prompt_tokens, answer
        prefix, kind = ("chatcmpl", "chat.completion") if params.is_chat else ("cmpl", "text_completion")
        kind += ".chunk" * (params.is_chat and params.stream)
        self.head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}

    def _choice(self, message: dict[str, Any], finish: str | None = None) -> dict[str, Any]:
        key = "delta" if self.params.stream else "message"
        said = {key: message} if self.params.is_chat else {"text": message.get("content", "")}
        return self.head | {"choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish}]}

    def _usage(self) -> dict[str, Any]:
        read, made = self.prompt_tokens, self.answer.tokens
        return {"usage": {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}}

    async def response(self, pieces: AsyncIterator[str]) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": "".join([piece async for piece in pieces])}
        if self.answer.calls:
            message |= {"content": message["content"] or None, "tool_calls": self.answer.calls}
        return self._choice(message, self.answer.finish) | self._usage()

    async def _chunks(self, first: str, pieces: AsyncIterator[str]) -> AsyncIterator[dict[str, Any]]:
        yield self._choice({"role": "assistant", "content": first})
        try:
            async for piece in pieces:
                if piece:
                    yield self._choice({"content": piece})
        except ApiError as error:  # the status has already been sent
            yield error.body()
            return
        for index, call in enumerate(self.answer.calls):
            yield self._choice({"tool_calls": [{"index": index, **call}]})
        yield self._choice({}, self.answer.finish)
        if self.params.stream_options.include_usage:
            yield self.head | {"choices": []} | self._usage()

    async def events(self, first: str, pieces: AsyncIterator[str]) -> AsyncIterator[bytes]:
        async for chunk in self._chunks(first, pieces):
            yield b"data: " + encode(chunk) + b"\n\n"
        yield b"data: [DONE]\n\n"
