"""The routes that run no model: health, stats, the tokenizer and the list of models."""

import time
from typing import Protocol

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt
from starlette.exceptions import HTTPException

from vsgl.api.completions.chat import ChatBody
from vsgl.api.http.bodies import Body, BodyReader, json_response
from vsgl.api.messages.request import MessagesBody
from vsgl.client.client import Client
from vsgl.protocol import calls
from vsgl.protocol.status import HealthStatus
from vsgl.protocol.supervision import SupervisorStatus
from vsgl.protocol.validation import JsonObject
from vsgl.runtime.config import EngineConfig

PROMETHEUS_TEXT = "text/plain; version=0.0.4"
LACKS_KEY = "vsgl.lacks_key"  # The guard puts this in the scope of a request that only an open route may answer.


class Launcher(Protocol):
    """It can say how the engine is, even when the engine itself cannot answer."""

    @property
    def status(self) -> SupervisorStatus:
        """The supervisor's latest, which costs nothing to read."""

    def health(self) -> HealthStatus:
        """This asks the tokenizer process first, and may wait some seconds for it."""


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: list[StrictInt] = Field(fail_fast=True)


def _tokenize_call(fields: JsonObject) -> calls.Tokenize:
    if fields.get("messages") is not None:
        return calls.Tokenize(ChatBody(**fields).chat())
    body = TokenizeBody(**fields)
    return calls.Tokenize(body.prompt, body.add_special_tokens)


def operation_routes(client: Client, bodies: BodyReader, launcher: Launcher, config: EngineConfig) -> APIRouter:
    router = APIRouter()
    created = int(time.time())

    def card() -> JsonObject:
        """Clients know the context's length by vLLM's name or by OpenRouter's. It is null while the model loads."""
        model = launcher.status.model
        length = model and model.longest_request
        identity = {"id": config.served_name, "object": "model", "created": created, "owned_by": "vsgl"}
        return identity | {"max_model_len": length, "context_length": length}

    @router.get("/health")
    def health(request: Request) -> Response:  # Asking for it may block, so FastAPI must run this one on a thread.
        report = launcher.health()
        body = {"status": report.status} if LACKS_KEY in request.scope else report.to_dict()
        return json_response(body, 503 if report.status == "unhealthy" else 200)

    @router.get("/stats")
    async def stats() -> Response:
        return json_response(await client.call_async(calls.GetStats()))

    @router.get("/metrics")
    async def metrics() -> Response:
        reply = await client.call_async(calls.GetMetrics())
        return Response(reply.text, media_type=PROMETHEUS_TEXT)

    @router.post("/flush_cache")
    async def flush_cache() -> Response:
        await client.call_async(calls.FlushCache())
        return json_response({"flushed": True})

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        tokenized = await client.call_async(await bodies.read(request, _tokenize_call))
        ids = tokenized.token_ids
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": tokenized.context_length})

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        chat = await bodies.read(request, lambda fields: MessagesBody(**fields).chat())
        tokenized = await client.call_async(calls.Tokenize(chat))
        return json_response({"input_tokens": len(tokenized.token_ids)})

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await bodies.read(request, lambda fields: DetokenizeBody(**fields))
        tokenized = await client.call_async(calls.Tokenize(body.tokens))
        return json_response({"prompt": tokenized.text})

    @router.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card()]})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in (config.served_name, config.model):
            raise HTTPException(404)
        return json_response(card())

    return router
