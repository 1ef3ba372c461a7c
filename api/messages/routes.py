"""The routes of the Messages API."""

from fastapi import APIRouter, Request, Response

from vsgl.api.blocks import BlockAnswer
from vsgl.api.generation import respond
from vsgl.api.http.app import Api
from vsgl.api.http.bodies import json_response
from vsgl.api.messages.encoder import MessagesEncoder
from vsgl.api.messages.errors import anthropic_error
from vsgl.api.messages.request import MessagesBody
from vsgl.api.service import Service
from vsgl.protocol.calls import Tokenize


def _router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/messages")
    async def messages(request: Request) -> Response:
        offer, encoder = await service.read(request, lambda fields, offer: MessagesEncoder(fields, offer.max_tokens()))
        return await respond(request, await service.engine(request, offer), BlockAnswer(encoder, offer.name))

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        offer, chat = await service.read(request, lambda fields, _: MessagesBody(**fields).chat())
        client = await service.engine(request, offer)
        tokenized = await client.call_async(Tokenize(chat))
        return json_response({"input_tokens": len(tokenized.token_ids)})

    return router


def _error_response(message: str, status: int) -> Response:
    return json_response(anthropic_error(message, status), status)


API = Api(_router, error_shapes={"/v1/messages*": _error_response})
