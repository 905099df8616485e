"""The HTTP routes."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from xihe.base.errors import UserError
from xihe.inference.generate import Row
from xihe.serving.access import check_access
from xihe.serving.catalog import Catalog, ServedModel
from xihe.serving.engine import Engine, Job, Token, as_api_error
from xihe.serving.errors import ApiError
from xihe.serving.options import ServingOptions
from xihe.serving.requests import ChatRequest, CompletionRequest, GenerationRequest
from xihe.serving.responses import Answer, Completion, encode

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


async def decode(engine: Engine, served: ServedModel, row: Row, answer: Answer, request: Request) -> AsyncIterator[str]:
    """Each token's text. The work ends with the answer, or as soon as the client leaves."""
    loop = asyncio.get_running_loop()
    events: asyncio.Queue[Token | ApiError] = asyncio.Queue()
    job = Job(served, row, lambda event: loop.call_soon_threadsafe(events.put_nowait, event))

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        engine.withdraw(job, ApiError(499, "the client has left"))

    engine.submit(job)
    watcher = asyncio.create_task(watch())
    try:
        while not answer.finish:
            if isinstance(event := await events.get(), ApiError):
                raise event
            yield answer.add(*event)
    finally:
        engine.withdraw(job)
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

    def prepare(kind: type[GenerationRequest], body: bytes) -> tuple[GenerationRequest, ServedModel, Row]:
        params = kind.read(body)
        served = catalog.find(params.model)
        return params, served, params.row_for(served, options)

    async def complete(kind: type[GenerationRequest], request: Request) -> Response:
        body = await read_body(request, options.max_request_bytes)
        params, served, row = await asyncio.to_thread(prepare, kind, body)  # a long text must not hold up the streams
        answer = Answer(served.tokenizer, params.stop, params.tool_names())
        completion = Completion(params, served.name, len(row.reply.prompt), answer)
        pieces = decode(engine, served, row, answer, request)
        if not params.stream:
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
