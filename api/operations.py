"""The server's own routes, which belong to no API: health, stats, the cache and the list of models.

Those that are about one engine take its model's name as `?model=`. Only a flush starts an engine or keeps one alive.
"""

import asyncio
import time
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from vsgl.api.http.app import Api
from vsgl.api.http.bodies import json_response
from vsgl.api.http.guards import LACKS_KEY
from vsgl.api.metrics import PROMETHEUS_TEXT, merge_metrics
from vsgl.api.models import Launcher, Offer, Running
from vsgl.api.service import Service
from vsgl.protocol import calls
from vsgl.protocol.errors import EngineUnavailableError
from vsgl.protocol.status import EngineState
from vsgl.protocol.validation import JsonObject

METRICS_SECONDS = 2.0  # An engine that takes longer is left out of a scrape, so that it hides no other.


def _router(service: Service) -> APIRouter:
    router = APIRouter()
    models = service.models
    created = int(time.time())

    async def card(offer: Offer) -> JsonObject:
        """Clients know the context's length by vLLM's name or by OpenRouter's. It is null while it is not known."""
        length = service.context_length(offer)
        identity = {"id": offer.name, "object": "model", "created": created, "owned_by": "vsgl"}
        if offer.lora:  # As in vLLM.
            identity["parent"] = offer.base_name
        if models.loads_on_demand:  # A client that offers a choice of models must know which of them can chat.
            identity["task"] = (await asyncio.to_thread(offer.card)).task
        has_disk_cache = offer.config.kv_cache_dir is not None  # Its path is not a client's business.
        return identity | {"max_model_len": length, "context_length": length, "disk_cache": has_disk_cache}

    def is_about_all(request: Request) -> bool:
        return models.loads_on_demand and "model" not in request.query_params

    async def launcher_of(request: Request) -> Launcher:
        offer = await models.find(request.query_params.get("model"))
        if not (running := service.running(offer)):
            raise EngineUnavailableError(f"{offer.name} is not loaded; it starts when a request names it")
        return running.launcher

    @router.get("/health")
    async def health(request: Request) -> Response:
        lacks_key = LACKS_KEY in request.scope
        # To a caller with no key, even a 404 would tell which models there are.
        if is_about_all(request) or (models.loads_on_demand and lacks_key):
            engines = {} if lacks_key else {"models": dict(map(_last_health, models.running()))}
            status, code = ("unhealthy", 503) if models.is_closing else ("healthy", 200)
            return json_response({"status": status, **engines}, code)
        report = await asyncio.to_thread((await launcher_of(request)).health)
        body = {"status": report.status} if lacks_key else report.to_dict()
        return json_response(body, 503 if report.status == "unhealthy" else 200)

    @router.get("/stats")
    async def stats(request: Request) -> Response:
        launcher = await launcher_of(request)
        return json_response(await launcher.client.call_async(calls.GetStats()))

    @router.get("/metrics")
    async def metrics(request: Request) -> Response:
        if is_about_all(request):
            ready = [one for one in models.running() if one.launcher.status.state is EngineState.READY]
            return Response(merge_metrics(await asyncio.gather(*map(_metrics, ready))), media_type=PROMETHEUS_TEXT)
        launcher = await launcher_of(request)
        reply = await launcher.client.call_async(calls.GetMetrics())
        return Response(reply.text, media_type=PROMETHEUS_TEXT)

    @router.post("/flush_cache")
    async def flush_cache(request: Request) -> Response:
        """A model that is not loaded may have files in the disk cache, and only its engine knows which they are."""
        offer = await models.find(request.query_params.get("model"))
        async for _ in request.stream():  # A disconnect can be seen only after the body.
            pass
        client = await service.engine(request, offer)
        await client.call_async(calls.FlushCache())
        return json_response({"flushed": True})

    @router.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [await card(offer) for offer in await models.offered()]})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        offer = await models.find(name)
        if not models.loads_on_demand and not offer.is_called(name):
            raise HTTPException(404)
        return json_response(await card(offer))

    return router


def _last_health(running: Running) -> tuple[str, JsonObject]:
    """This is the supervisor's view, so that an engine that hangs does not hold up the server's health."""
    config = running.offer.config
    health = running.launcher.status.health(config.max_concurrent, config.max_queue_size)
    return running.offer.name, health.to_dict() | {"adapters": [*config.lora]}


async def _metrics(running: Running) -> tuple[str, str]:
    text = ""
    with suppress(EngineUnavailableError, TimeoutError):
        text = (await asyncio.wait_for(running.launcher.client.call_async(calls.GetMetrics()), METRICS_SECONDS)).text
    return running.offer.name, text


API = Api(_router, open_paths=("/health",))
