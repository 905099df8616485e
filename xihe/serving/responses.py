"""The pieces of a request's choices as one response, or as a stream of events, in OpenAI's layouts."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from xihe.serving.catalog import ServedModel
from xihe.serving.choices import Choice, Piece
from xihe.serving.errors import ApiError
from xihe.serving.logprobs import for_chat, for_completion
from xihe.serving.requests import GenerationRequest


def encode(value: Any) -> bytes:
    """As ASCII, or some clients would take a character such as U+2028 for the end of an event's line."""
    return json.dumps(value).encode()


def _event(value: Any) -> bytes:
    return b"data: " + encode(value) + b"\n\n"


def _joined(pieces: Sequence[Piece]) -> Piece:
    """All those of one choice."""
    return pieces[-1]._replace(
        content="".join(piece.content for piece in pieces),
        reasoning="".join(piece.reasoning for piece in pieces),
        scored=[token for piece in pieces for token in piece.scored],
        calls=[call for piece in pieces for call in piece.calls],
        is_first=True,
    )


class Completion:
    def __init__(self, params: GenerationRequest, served: ServedModel, choices: list[Choice]) -> None:
        self.params, self.served, self.choices = params, served, choices
        prefix, kind = ("chatcmpl", "chat.completion") if params.is_chat else ("cmpl", "text_completion")
        kind += ".chunk" * (params.is_chat and params.stream)
        self._head: dict[str, Any] = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "model": served.name}
        self._head |= {"created": int(time.time())} | ({"usage": None} if params.stream_options.include_usage else {})

    def _message(self, piece: Piece) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": ""} if piece.is_first else {}
        if piece.calls:
            numbered = [{"index": index, **call} for index, call in enumerate(piece.calls)]
            message |= {"content": None, "tool_calls": numbered if self.params.stream else piece.calls}
        said = {"content": piece.content, "reasoning_content": piece.reasoning}
        return message | {key: text for key, text in said.items() if text}

    def _choice(self, piece: Piece) -> dict[str, Any]:
        params, logprobs = self.params, None
        if piece.scored or (params.top_count is not None and not params.stream):
            logprobs = (for_chat if params.is_chat else for_completion)(self.served.tokenizer, piece.scored)
        key = "delta" if params.stream else "message"
        said = {key: self._message(piece)} if params.is_chat else {"text": piece.content}
        return {"index": piece.choice, **said, "logprobs": logprobs, "finish_reason": piece.finish}

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many answers it has."""
        read = sum(len(choice.prompt.tokens) for choice in self.choices[:: self.params.n])
        made = sum(choice.answer.tokens for choice in self.choices)
        return {"usage": {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}}

    async def response(self, arrivals: AsyncIterator[list[Piece]]) -> dict[str, Any]:
        by_choice: list[list[Piece]] = [[] for _ in self.choices]
        async for pieces in arrivals:
            for piece in pieces:
                by_choice[piece.choice].append(piece)
        return self._head | {"choices": [self._choice(_joined(pieces)) for pieces in by_choice]} | self._usage()

    def _chunks(self, pieces: list[Piece]) -> bytes:
        return b"".join(_event(self._head | {"choices": [self._choice(piece)]}) for piece in pieces)

    async def events(self, first: list[Piece], arrivals: AsyncIterator[list[Piece]]) -> AsyncIterator[bytes]:
        yield self._chunks(first)
        try:
            async for pieces in arrivals:
                if pieces:
                    yield self._chunks(pieces)
            if self.params.stream_options.include_usage:
                yield _event(self._head | {"choices": []} | self._usage())
        except ApiError as error:  # the status has already been sent
            yield _event(error.body())
        yield b"data: [DONE]\n\n"
