"""Every HTTP route. Most only make one call to the engine, and write its reply as JSON."""

import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import Field, StrictInt
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from vsgl.api.bodies import Body, BodyReader, error_response, json_response
from vsgl.api.embeddings import embedding_routes
from vsgl.api.generation import answer
from vsgl.api.openai_chat import ChatBody, ChatEncoder
from vsgl.api.openai_completions import CompletionEncoder
from vsgl.api.page import page_response
from vsgl.client.client import Client
from vsgl.protocol import calls
from vsgl.protocol.errors import EngineError
from vsgl.protocol.status import HealthStatus
from vsgl.protocol.validation import JsonObject
from vsgl.runtime.config import EngineConfig

PROMETHEUS_TEXT = "text/plain; version=0.0.4"


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: list[StrictInt] = Field(fail_fast=True)


class WatchQuery(Body):
    after: float = 0


def _tokenize_call(fields: JsonObject) -> calls.Tokenize:
    if fields.get("messages") is not None:
        return calls.Tokenize(ChatBody(**fields).chat())
    body = TokenizeBody(**fields)
    return calls.Tokenize(body.prompt, body.add_special_tokens)


def create_app(client: Client, get_health: Callable[[], HealthStatus], config: EngineConfig) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    bodies = BodyReader()
    card = {"id": config.model, "object": "model", "created": int(time.time()), "owned_by": "vsgl"}

    @app.exception_handler(EngineError)
    async def engine_error(_: Request, error: EngineError) -> Response:
        return error_response(str(error), error.status)

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        return error_response(f"{error.detail}: {request.method} {request.url.path}", error.status_code)

    @app.exception_handler(ClientDisconnect)
    async def body_cut_off(*_: object) -> Response:
        return Response(status_code=400)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        encoder = await bodies.read(request, ChatEncoder)
        return await answer(request, client, config.model, encoder)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        encoder = await bodies.read(request, lambda fields: CompletionEncoder(fields, config.capacity))
        await encoder.check_prompt_logprobs(client)
        return await answer(request, client, config.model, encoder)

    app.include_router(embedding_routes(client, bodies, config))

    @app.get("/")
    async def page() -> Response:
        return page_response()

    @app.get("/watch")
    async def watch(request: Request) -> Response:
        query: dict[str, Any] = dict(request.query_params)
        watched = await client.call_async(calls.Watch(WatchQuery(**query).after))
        return json_response({"model": config.model, **vars(watched)})

    @app.get("/health")
    def health() -> Response:  # `get_health` may block, so FastAPI must run this one on a thread.
        report = get_health()
        return json_response(report.to_dict(), 503 if report.status == "unhealthy" else 200)

    @app.get("/stats")
    async def stats() -> Response:
        return json_response(await client.call_async(calls.GetStats()))

    @app.get("/metrics")
    async def metrics() -> Response:
        reply = await client.call_async(calls.GetMetrics())
        return Response(reply.text, media_type=PROMETHEUS_TEXT)

    @app.post("/flush_cache")
    async def flush_cache() -> Response:
        await client.call_async(calls.FlushCache())
        return json_response({"flushed": True})

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        tokenized = await client.call_async(await bodies.read(request, _tokenize_call))
        ids = tokenized.token_ids
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": tokenized.context_length})

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await bodies.read(request, lambda fields: DetokenizeBody(**fields))
        tokenized = await client.call_async(calls.Tokenize(body.tokens))
        return json_response({"prompt": tokenized.text})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name != config.model:
            raise HTTPException(404)
        return json_response(card)

    return app
