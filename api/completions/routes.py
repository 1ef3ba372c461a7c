"""The two completion routes, and the two that show how their prompts are tokenized. Errors have OpenAI's shape."""

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from vsgl.api.completions.chat import ChatBody, ChatEncoder
from vsgl.api.completions.envelope import Envelope
from vsgl.api.completions.text import DEFAULT_MAX_TOKENS, CompletionEncoder
from vsgl.api.generation import respond
from vsgl.api.http.app import Api
from vsgl.api.http.bodies import Body, json_response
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
    config = service.config

    @router.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        encoder = await service.bodies.read(request, lambda fields: ChatEncoder(fields, service.max_tokens()))
        return await respond(request, service.client, Envelope(encoder, config.served_name))

    @router.post("/v1/completions")
    async def completions(request: Request) -> Response:
        limit = service.max_tokens(DEFAULT_MAX_TOKENS)
        encoder = await service.bodies.read(request, lambda fields: CompletionEncoder(fields, config.capacity, limit))
        await encoder.check_prompt_logprobs(service.client)
        return await respond(request, service.client, Envelope(encoder, config.served_name))

    @router.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        call = await service.bodies.read(request, _tokenize_call)
        tokenized = await service.client.call_async(call)
        ids = tokenized.token_ids
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": tokenized.context_length})

    @router.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await service.bodies.read(request, lambda fields: DetokenizeBody(**fields))
        tokenized = await service.client.call_async(Tokenize(body.tokens))
        return json_response({"prompt": tokenized.text})

    return router


def _tokenize_call(fields: JsonObject) -> Tokenize:
    if fields.get("messages") is not None:
        return Tokenize(ChatBody(**fields).chat())
    body = TokenizeBody(**fields)
    return Tokenize(body.prompt, body.add_special_tokens)


API = Api(_router)
