"""`/v1/embeddings` and `/v1/rerank`. Each makes one call to the engine, however many inputs it has."""

import asyncio
import base64
import json
import uuid
from collections.abc import AsyncIterator, Iterable

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from vsgl.api.embeddings.bodies import EmbeddingBody, RerankBody
from vsgl.api.http.app import Api
from vsgl.api.models import Offer
from vsgl.api.service import Service, unless_disconnected
from vsgl.client.pooling import floats_of
from vsgl.protocol.calls import Embed, Pooled, Rerank
from vsgl.protocol.validation import JsonObject

COHERE_DOCUMENT_TOKENS = 4096  # This is the default of `max_tokens_per_doc` on Cohere's route.
CHARACTERS_PER_WRITE = 2**15
WRITE_PAUSE = 0.001  # A token takes several turns of the event loop to reach its stream, so one turn is too little.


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
    async def rerank(request: Request) -> Response:
        return await ranking(request, None)

    @router.post("/v2/rerank")
    async def cohere_rerank(request: Request) -> Response:
        return await ranking(request, COHERE_DOCUMENT_TOKENS)

    async def ranking(request: Request, usual_document_tokens: int | None) -> Response:
        offer, body = await service.read(request, lambda fields, _: RerankBody.read(fields))
        call = body.call(usual_document_tokens)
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
