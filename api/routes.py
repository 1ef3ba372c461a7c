"""The HTTP app. A route that generates reads its body into an encoder, and `respond` does the rest."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from vsgl.api.blocks import BlockAnswer
from vsgl.api.completions.chat import ChatEncoder
from vsgl.api.completions.envelope import Envelope
from vsgl.api.completions.text import DEFAULT_MAX_TOKENS, CompletionEncoder
from vsgl.api.embeddings.routes import embedding_routes
from vsgl.api.generation import respond
from vsgl.api.http.bodies import BodyReader
from vsgl.api.http.errors import error_response
from vsgl.api.messages.encoder import MessagesEncoder
from vsgl.api.operations import Launcher, operation_routes
from vsgl.api.page.routes import page_routes
from vsgl.api.responses.encoder import ResponsesEncoder
from vsgl.client.client import Client
from vsgl.protocol.errors import EngineError
from vsgl.protocol.params import NO_LIMIT
from vsgl.runtime.config import EngineConfig


def create_app(client: Client, launcher: Launcher, config: EngineConfig) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    bodies = BodyReader()
    model = config.served_name

    def max_tokens(usual: int = NO_LIMIT) -> int:
        """The limit of a request that gives none: the server's, or else its API's. The checkpoint's plays no part."""
        own = config.sampling_defaults and config.sampling_defaults.max_tokens
        return own if isinstance(own, int) else usual

    @app.exception_handler(EngineError)
    async def engine_error(request: Request, error: EngineError) -> Response:
        return error_response(str(error), error.status, request.url.path)

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        path = request.url.path
        return error_response(f"{error.detail}: {request.method} {path}", error.status_code, path)

    @app.exception_handler(ClientDisconnect)
    async def body_cut_off(*_: object) -> Response:
        return Response(status_code=400)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        encoder = await bodies.read(request, lambda fields: ChatEncoder(fields, max_tokens()))
        return await respond(request, client, Envelope(encoder, model))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        limit = max_tokens(DEFAULT_MAX_TOKENS)
        encoder = await bodies.read(request, lambda fields: CompletionEncoder(fields, config.capacity, limit))
        await encoder.check_prompt_logprobs(client)
        return await respond(request, client, Envelope(encoder, model))

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        encoder = await bodies.read(request, lambda fields: ResponsesEncoder(fields, max_tokens()))
        return await respond(request, client, BlockAnswer(encoder, model))

    @app.post("/v1/messages")
    async def messages(request: Request) -> Response:
        encoder = await bodies.read(request, lambda fields: MessagesEncoder(fields, max_tokens()))
        return await respond(request, client, BlockAnswer(encoder, model))

    app.include_router(embedding_routes(client, bodies, config))
    app.include_router(operation_routes(client, bodies, launcher, config))
    app.include_router(page_routes(client, launcher, config))
    return app
