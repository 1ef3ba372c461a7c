"""The completion routes, and the two that show how their prompts are tokenized. Errors have OpenAI's shape."""

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from vsgl.api.completions.chat import ChatBody, ChatEncoder
from vsgl.api.completions.envelope import Envelope
from vsgl.api.completions.infill import InfillAnswer
from vsgl.api.completions.text import DEFAULT_MAX_TOKENS, CompletionEncoder
from vsgl.api.generation import respond
from vsgl.api.http.app import Api
from vsgl.api.http.bodies import Body, json_response
from vsgl.api.models import Offer
from vsgl.api.service import Service
from vsgl.protocol.calls import Tokenize
from vsgl.protocol.validation import JsonObject


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: list[StrictInt] = Field(fail_fast=True)


def _router(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        offer, encoder = await service.read(request, lambda fields, offer: ChatEncoder(fields, offer.max_tokens()))
        return await respond(request, await service.engine(request, offer), Envelope(encoder, offer.name))

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        offer, encoder = await service.read(request, _completion_encoder)
        client = await service.engine(request, offer)
        await encoder.check_prompt_logprobs(client)
        return await respond(request, client, Envelope(encoder, offer.name))

    @router.post("/infill")
    async def infill(request: Request) -> Response:
        offer, answer = await service.read(request, _infill_answer)
        return await respond(request, await service.engine(request, offer), answer)

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        offer, call = await service.read(request, lambda fields, _: _tokenize_call(fields))
        client = await service.engine(request, offer)
        tokenized = await client.call_async(call)
        ids = tokenized.token_ids
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": tokenized.context_length})

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        offer, body = await service.read(request, lambda fields, _: DetokenizeBody(**fields))
        client = await service.engine(request, offer)
        tokenized = await client.call_async(Tokenize(body.tokens))
        return json_response({"prompt": tokenized.text})

    return router


def _completion_encoder(fields: JsonObject, offer: Offer) -> CompletionEncoder:
    return CompletionEncoder(fields, offer.config.capacity, offer.max_tokens(DEFAULT_MAX_TOKENS))


def _infill_answer(fields: JsonObject, offer: Offer) -> InfillAnswer:
    return InfillAnswer(fields, offer.name, offer.max_tokens())


def _tokenize_call(fields: JsonObject) -> Tokenize:
    if fields.get("messages") is not None:
        return Tokenize(ChatBody(**fields).chat())
    body = TokenizeBody(**fields)
    return Tokenize(body.prompt, body.add_special_tokens)


API = Api(_router)
