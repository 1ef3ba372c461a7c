"""The route of the Responses API."""

from fastapi import APIRouter, Request, Response

from vsgl.api.blocks import BlockAnswer
from vsgl.api.generation import respond
from vsgl.api.http.app import Api
from vsgl.api.http.bodies import json_response
from vsgl.api.responses.encoder import ResponsesEncoder
from vsgl.api.responses.errors import responses_error
from vsgl.api.service import Service


def _router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/responses")
    async def responses(request: Request) -> Response:
        offer, encoder = await service.read(request, lambda fields, offer: ResponsesEncoder(fields, offer.max_tokens()))
        return await respond(request, await service.engine(request, offer), BlockAnswer(encoder, offer.name))

    return router


def _error_response(message: str, status: int) -> Response:
    return json_response(responses_error(message, status), status)


API = Api(_router, error_shapes={"/v1/responses*": _error_response})
