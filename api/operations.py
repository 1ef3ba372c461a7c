"""The server's own routes, which belong to no API: health, stats, the cache and the list of models."""

import time

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from vsgl.api.http.app import Api
from vsgl.api.http.bodies import json_response
from vsgl.api.http.guards import LACKS_KEY
from vsgl.api.service import Service
from vsgl.protocol import calls
from vsgl.protocol.validation import JsonObject

PROMETHEUS_TEXT = "text/plain; version=0.0.4"


def _router(service: Service) -> APIRouter:
    router = APIRouter()
    config = service.config
    created = int(time.time())

    def card() -> JsonObject:
        """Clients know the context's length by vLLM's name or by OpenRouter's. It is null while the model loads."""
        model = service.launcher.status.model
        length = model and model.longest_request
        identity = {"id": config.served_name, "object": "model", "created": created, "owned_by": "vsgl"}
        return identity | {"max_model_len": length, "context_length": length}

    @router.get("/health")
    def health(request: Request) -> Response:  # Asking for it may block, so FastAPI must run this one on a thread.
        report = service.launcher.health()
        body = {"status": report.status} if LACKS_KEY in request.scope else report.to_dict()
        return json_response(body, 503 if report.status == "unhealthy" else 200)

    @router.get("/stats")
    async def stats() -> Response:
        return json_response(await service.client.call_async(calls.GetStats()))

    @router.get("/metrics")
    async def metrics() -> Response:
        reply = await service.client.call_async(calls.GetMetrics())
        return Response(reply.text, media_type=PROMETHEUS_TEXT)

    @router.post("/flush_cache")
    async def flush_cache() -> Response:
        await service.client.call_async(calls.FlushCache())
        return json_response({"flushed": True})

    @router.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card()]})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in (config.served_name, config.model):
            raise HTTPException(404)
        return json_response(card())

    return router


API = Api(_router, open_paths=("/health",))
