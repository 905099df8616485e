"""An answer in OpenAI's layouts: whole, or as a stream of events."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from xihe.serving.answer import Answer
from xihe.serving.asking import Asking
from xihe.serving.errors import ApiError


def encode(value: Any) -> bytes:
    """As ASCII, or some clients would take a character such as U+2028 for the end of an event's line."""
    return json.dumps(value).encode()


class Completion:
    """`pieces` is the answer's text. Once it has run out, `answer` holds the rest."""

    def __init__(self, asking: Asking, model: str, prompt_tokens: int, answer: Answer) -> None:
        self.asking, self.prompt_tokens, self.answer = asking, prompt_tokens, answer
        prefix, kind = ("chatcmpl", "chat.completion") if asking.is_chat else ("cmpl", "text_completion")
        kind += ".chunk" * (asking.is_chat and asking.stream)
        self.head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}

    def _choice(self, message: dict[str, Any], finish: str | None = None) -> dict[str, Any]:
        key = "delta" if self.asking.stream else "message"
        said = {key: message} if self.asking.is_chat else {"text": message.get("content", "")}
        return self.head | {"choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish}]}

    def _usage(self) -> dict[str, Any]:
        read, made = self.prompt_tokens, self.answer.tokens
        return {"usage": {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}}

    async def whole(self, pieces: AsyncIterator[str]) -> dict[str, Any]:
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
        if self.asking.stream_options.include_usage:
            yield self.head | {"choices": []} | self._usage()

    async def events(self, first: str, pieces: AsyncIterator[str]) -> AsyncIterator[bytes]:
        async for chunk in self._chunks(first, pieces):
            yield b"data: " + encode(chunk) + b"\n\n"
        yield b"data: [DONE]\n\n"
