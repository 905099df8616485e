"""The HTTP routes."""

import asyncio
import math
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from xihe.base.errors import UserError
from xihe.serving.access import check_access
from xihe.serving.catalog import Catalog, ServedModel
from xihe.serving.chat_request import ChatRequest
from xihe.serving.choices import Choice, Piece
from xihe.serving.engine import Engine, Job, Progress, as_api_error
from xihe.serving.errors import ApiError
from xihe.serving.options import ServingOptions
from xihe.serving.requests import CompletionRequest, GenerationRequest
from xihe.serving.responses import Completion, encode

STREAM_INTERVAL = 0.05  # seconds. Tokens that come faster are sent together
PAGE = Path(__file__).with_name("page")
PAGE_FILES = {"/": ("chat.html", "html"), "/chat.css": ("chat.css", "css"), "/chat.js": ("chat.js", "javascript")}
# The browser then runs no script but ours, loads nothing from elsewhere, and lets no other site frame the page.
PAGE_POLICY = "default-src 'self'; img-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"


def as_response(value: Any, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


async def error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "the client has left")
    failure = as_api_error(error)
    return as_response(failure.body(), failure.status)


async def read_body(request: Request, limit: int) -> bytes:
    """Counted as it comes, since a body need not declare its length."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise ApiError(413, f"the request is larger than {limit:,} bytes", code="request_too_large")
    return bytes(body)


async def decode(engine: Engine, completion: Completion, request: Request) -> AsyncIterator[list[Piece]]:
    """The new pieces of all the choices, as they come. The work ends with them, or as soon as the client leaves."""
    events: asyncio.Queue[tuple[Choice, Progress | ApiError]] = asyncio.Queue()
    params, jobs = completion.params, dict[Choice, Job]()

    def report(choice: Choice, event: Progress | ApiError) -> None:
        events.put_nowait((choice, event))

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        engine.abandon(*jobs.values(), error=ApiError(499, "the client has left"))

    # This thread takes a core and the interpreter from the engine's, so it is woken no more often than it must be.
    interval = STREAM_INTERVAL if params.stream else 0.0 if params.stop else math.inf
    for choice in completion.choices:
        due = 0.0 if params.stream else interval
        jobs[choice] = Job(completion.served, choice.row, partial(report, choice), interval, due)
    engine.submit(*jobs.values())
    watcher, unfinished = asyncio.create_task(watch()), set(jobs)
    try:
        while unfinished:
            pieces: list[Piece] = []
            for choice, event in [await events.get(), *(events.get_nowait() for _ in range(events.qsize()))]:
                if isinstance(event, ApiError):
                    raise event
                if choice in unfinished:
                    pieces += choice.read(event)
                    if choice.finish:
                        unfinished.remove(choice)
                        engine.withdraw(jobs[choice])
            yield pieces
    finally:
        engine.abandon(*jobs.values())
        watcher.cancel()


def describe(name: str, served: ServedModel, options: ServingOptions) -> dict[str, Any]:
    standard = {"id": name, "object": "model", "created": served.created, "owned_by": "xihe"}
    defaults = {
        "temperature": 0 if options.decode_strategy == "greedy" else options.temperature,
        "top_p": options.top_p,
        "top_k": options.top_k,
        "repetition_penalty": options.repetition_penalty,
        "max_tokens": options.max_new_tokens,
    }
    return standard | {"root": served.name, "max_model_len": served.context, "chat": served.chat, "defaults": defaults}


def create_app(catalog: Catalog, engine: Engine, options: ServingOptions, key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None)  # which turns off /docs and /redoc: they load scripts from other sites
    for kind in (ApiError, UserError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, error_response)

    async def guard(request: Request) -> None:
        check_access(request.headers, key)

    def prepare(kind: type[GenerationRequest], body: bytes) -> Completion:
        params = kind.read(body)
        served = catalog.find(params.model)
        choices = params.choices_for(served, options)
        is_scoring = options.dtype == "auto" and choices[0].row.scores_prompt  # half precision would move a score
        return Completion(params, served.in_fp32 if is_scoring else served, choices)

    async def complete(kind: type[GenerationRequest], request: Request) -> Response:
        body = await read_body(request, options.max_request_bytes)
        completion = await asyncio.to_thread(prepare, kind, body)  # a long text must not hold up the streams
        pieces = decode(engine, completion, request)
        if not completion.params.stream:
            return as_response(await completion.response(pieces))
        first = await anext(pieces)  # until then, a full queue or a damaged model can still set the status
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(completion.events(first, pieces), headers=headers, media_type="text/event-stream")

    api = APIRouter(prefix="/v1", dependencies=[Depends(guard)])

    @api.get("/models")
    def models() -> Response:
        data = [describe(name, served, options) for name, served in catalog.listing().items()]
        return as_response({"object": "list", "data": data})

    @api.get("/models/{name}")
    def model(name: str) -> Response:
        return as_response(describe(name, catalog.find(name), options))

    @api.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(ChatRequest, request)

    @api.post("/completions")
    async def completions(request: Request) -> Response:
        return await complete(CompletionRequest, request)

    def page(request: Request) -> Response:
        """Open to all: it holds nothing about the models, and is where the key is typed."""
        name, kind = PAGE_FILES[request.scope["route"].path]
        headers = {"Content-Security-Policy": PAGE_POLICY, "Cache-Control": "no-cache"}
        return Response((PAGE / name).read_bytes(), headers=headers, media_type=f"text/{kind}")

    app.include_router(api)
    for path in PAGE_FILES:
        app.get(path)(page)
    return app
