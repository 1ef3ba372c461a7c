"""What the routes of every API are given: the way from a request to its model, and from there to an engine."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from vsgl.api.fields.lora import read_lora, with_lora
from vsgl.api.http.bodies import BodyReader
from vsgl.api.models import Models, Offer, Running
from vsgl.client.client import Client
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject

LEASES = "vsgl.leases"  # Under this key, a request's scope has what is to be released after its answer.

Made = TypeVar("Made")


@dataclass(frozen=True)
class Service:
    models: Models
    bodies: BodyReader

    async def read(self, request: Request, make: Callable[[JsonObject, Offer], Made]) -> tuple[Offer, Made]:
        """What the body's `model` and `lora` name, and what `make` makes of it. A bad request thus starts no engine."""
        async with self.bodies.reading(request) as body:
            name = body.fields.get("model")
            found = await self.models.find(name)
            offer = found.choosing(await body.run(lambda: read_lora(body.fields)), name)
            return offer, await body.run(lambda: make(with_lora(body.fields, offer.lora), offer))

    async def engine(self, request: Request, offer: Offer, keep_alive: float | None = None) -> Client:
        """Wait for the model's engine, which then stays until this request has been answered."""
        lease = self.models.lease(offer, keep_alive)
        request.scope[LEASES].callback(lease.release)
        if lease.client.done():
            return lease.client.result()
        return await unless_disconnected(request, asyncio.wrap_future(lease.client))

    def running(self, offer: Offer) -> Running | None:
        return next((one for one in self.models.running() if one.offer.name == offer.base_name), None)

    def context_length(self, offer: Offer) -> int | None:
        """The most tokens in a request. Once the model has loaded, this counts the size of its KV pool too."""
        running = self.running(offer)
        model = running and running.launcher.status.model
        return model.longest_request if model else offer.context_length


async def unless_disconnected(request: Request, future: asyncio.Future[Made]) -> Made:
    """Wait for a future, after the body has been read. If the client leaves first, the future is cancelled."""
    disconnect = asyncio.ensure_future(request.receive())  # No other ASGI message can follow the body.
    either: list[asyncio.Future[Any]] = [future, disconnect]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        future.cancel()
    if future.cancelled():
        raise InvalidRequestError("the client disconnected")
    return future.result()


def releasing_leases(app: ASGIApp) -> ASGIApp:
    """A stream outlives its route's function, so a lease can be released only here, however the answer has ended."""

    async def releasing(scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as leases:
            await app({**scope, LEASES: leases}, receive, send)

    return releasing
