"""`/v1/embeddings` and `/v1/rerank`. Each makes one call to the engine, however many inputs it has."""

import asyncio
import base64
import json
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field, field_validator

from vsgl.api.fields.answer_fields import POOLING, one_value, refuse_unhonoured
from vsgl.api.http.app import Api
from vsgl.api.http.bodies import Body
from vsgl.api.models import Offer
from vsgl.api.service import Service, unless_disconnected
from vsgl.client.pooling import floats_of
from vsgl.protocol.calls import MAX_INPUTS, Embed, Pooled, Rerank
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject, abbreviate

Positive = Annotated[int, Field(ge=1, lt=2**31)]
CHARACTERS_PER_WRITE = 2**15
WRITE_PAUSE = 0.001  # A token takes several turns of the event loop to reach its stream, so one turn is too little.


class PoolingBody(Body):
    timeout: float | None = Field(default=None, gt=0)
    cache_salt: str | None = None

    @classmethod
    def read(cls, fields: JsonObject) -> Self:
        refuse_unhonoured(fields, POOLING, honoured=cls.model_fields)
        return cls(**fields | {"cache_salt": one_value(fields, "cache_salt")})


class EmbeddingBody(PoolingBody):
    input: list[Any] = Field(default=[])  # The engine checks each one.
    input_ids: list[Any] = Field(default=[])
    dimensions: Positive | None = None
    encoding_format: Literal["float", "base64"] = "float"

    @field_validator("input", mode="before")
    @classmethod
    def _as_list_of_texts(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [value]
        if not isinstance(value, list) or not value:
            raise ValueError(f"it must be a text or a list of texts; got {abbreviate(value)}")
        if any(isinstance(one, int | list) for one in value):
            raise ValueError(
                "it has token ids, which OpenAI's clients make with OpenAI's tokenizer; give LangChain's "
                "OpenAIEmbeddings check_embedding_ctx_length=False, or send this model's own ids as input_ids"
            )
        return within_limit(value)

    @field_validator("input_ids", mode="before")
    @classmethod
    def _as_lists_of_ids(cls, value: Any) -> Any:
        match value:
            case [int(), *_]:
                return [value]
            case [_, *_] if all(isinstance(one, list) for one in value):
                return within_limit(value)
        raise ValueError(f"it must be token ids, or a list of lists of them; got {abbreviate(value)}")

    def call(self) -> Embed:
        if bool(self.input) == bool(self.input_ids):
            raise InvalidRequestError("give either input or input_ids")
        return Embed(self.input or self.input_ids, self.dimensions, self.timeout, cache_salt=self.cache_salt)


class RerankBody(PoolingBody):
    query: str
    documents: list[str] = Field(fail_fast=True)
    instruction: str | None = None
    top_n: int = Field(default=0, ge=0)  # As at vLLM, 0 asks for all.
    return_documents: bool = False

    @field_validator("documents", mode="before")
    @classmethod
    def _as_texts(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return [one.get("text", one) if isinstance(one, dict) else one for one in within_limit(value)]


def within_limit(inputs: list[Any]) -> list[Any]:
    if len(inputs) > MAX_INPUTS:
        raise ValueError(f"{len(inputs):,} were given, and the limit is {MAX_INPUTS:,}; send them in several requests")
    return inputs


def _router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        offer, body = await service.read(request, lambda fields, _: EmbeddingBody.read(fields))
        replies = await _run(service, request, offer, body.call())
        encode = _base64_of if body.encoding_format == "base64" else floats_of
        data = ({"object": "embedding", "index": one.index, "embedding": encode(one)} for one in replies)
        return list_response({"object": "list", "model": offer.name, "usage": _usage(replies)}, "data", data)

    @router.post("/rerank")
    @router.post("/v1/rerank")
    @router.post("/v2/rerank")
    async def rerank(request: Request) -> Response:
        offer, body = await service.read(request, lambda fields, _: RerankBody.read(fields))
        call = Rerank(body.query, body.documents, body.instruction, body.timeout, body.cache_salt)
        # A search may well have found nothing.
        replies = await _run(service, request, offer, call) if body.documents else []
        results: list[JsonObject] = [{"index": one.index, "relevance_score": floats_of(one)[0]} for one in replies]
        results.sort(key=lambda result: -result["relevance_score"])
        if body.return_documents:
            results = [result | {"document": {"text": body.documents[result["index"]]}} for result in results]
        header = {"id": f"rerank-{uuid.uuid4().hex}", "model": offer.name, "usage": _usage(replies)}
        return list_response(header, "results", results[: body.top_n or None])

    return router


async def _run(service: Service, request: Request, offer: Offer, call: Embed | Rerank) -> list[Pooled]:
    """Wait for the engine's replies. If the client disconnects first, the request is aborted."""
    client = await service.engine(request, offer)
    return await unless_disconnected(request, client.pool_async(call))


def list_response(header: JsonObject, key: str, items: Iterable[object]) -> Response:
    """A JSON object that ends with a list. That may take 100 MB, so it is written in pieces, and others run between."""

    async def pieces() -> AsyncIterator[str]:
        text = json.dumps(header | {key: []}).removesuffix("]}")
        for number, item in enumerate(items):
            text += (", " if number else "") + json.dumps(item)
            if len(text) >= CHARACTERS_PER_WRITE:
                yield text
                text = ""
                await asyncio.sleep(WRITE_PAUSE)
        yield text + "]}"

    return StreamingResponse(pieces(), media_type="application/json")


def _base64_of(reply: Pooled) -> str:
    return base64.b64encode(reply.values).decode()


def _usage(replies: list[Pooled]) -> JsonObject:
    tokens = sum(one.prompt_tokens for one in replies)
    details = {"cached_tokens": sum(one.cached_tokens for one in replies)}
    return {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": details}


API = Api(_router)
