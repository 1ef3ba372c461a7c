"""The routes of Ollama's API. Those that would change the models on this machine say what to do in their place."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

from fastapi import APIRouter, Request, Response

from vsgl.api.embeddings.routes import list_response
from vsgl.api.generation import respond
from vsgl.api.http.app import Api
from vsgl.api.http.bodies import json_response
from vsgl.api.models import Offer
from vsgl.api.ollama import listing
from vsgl.api.ollama.abilities import has_template
from vsgl.api.ollama.answer import NDJSON, OllamaAnswer, Part, Shape, chat_shape, generate_shape, line
from vsgl.api.ollama.embed import EmbedBody, OlderEmbedBody
from vsgl.api.ollama.request import ChatBody, GenerateBody, OllamaBody
from vsgl.api.ollama.times import Stopwatch
from vsgl.api.service import Service, unless_disconnected
from vsgl.client.client import Prompt
from vsgl.client.pooling import floats_of
from vsgl.protocol.calls import Chat, Pooled
from vsgl.protocol.params import SamplingParams
from vsgl.protocol.validation import JsonObject

OLLAMA_VERSION = "0.14.0"  # Front ends compare this with the release that brought a feature, and want three numbers.
OWN_SETTINGS = "give a model a name and settings of its own in the models file of vsgl serve"
NO_ACCOUNT = "vsgl has no account at ollama.com; use Ollama for that"
REMEDIES = {
    "pull": "no request makes vsgl download anything; on the server's machine, run: vsgl pull MODEL",
    "push": "vsgl uploads no models; use Ollama or Hugging Face's hf command for that",
    "create": f"vsgl reads no Modelfile from a request; {OWN_SETTINGS}",
    "copy": "vsgl copies no models; to give one another name, run: vsgl serve NAME=MODEL",
    "delete": "no request makes vsgl remove a model; use the program that stored it, such as ollama rm or hf cache rm",
    "blobs/{digest}": "vsgl takes no uploads; put the file on the server's machine, and run: vsgl serve NAME=PATH",
    **dict.fromkeys(["me", "signout", "user/{rest:path}", "status"], NO_ACCOUNT),
    **dict.fromkeys(
        ["web_search", "web_fetch", "experimental/{rest:path}"],
        "vsgl does not reach the web; have the client do that, and offer it to the model as a tool",
    ),
}


def _router(service: Service) -> APIRouter:
    router = APIRouter()
    _add_generation(router, service)
    _add_embeddings(router, service)
    _add_listings(router, service)
    for path, remedy in REMEDIES.items():
        _add_refusal(router, f"/api/{path}", remedy)
    return router


def _add_generation(router: APIRouter, service: Service) -> None:
    async def answer(
        request: Request, offer: Offer, shape: Shape, body: OllamaBody, prompt: Prompt | None, params: SamplingParams
    ) -> Response:
        if prompt is None:
            done_reason = await _load_or_unload(service, request, offer, body.keep_alive)
            return json_response(line(offer.name, shape, Part(), done_reason))
        watch = Stopwatch()
        client = await service.engine(request, offer, body.keep_alive)
        watch.on_loaded()
        return await respond(request, client, OllamaAnswer(offer.name, shape, body, prompt, params, watch), NDJSON)

    @router.post("/api/chat")
    async def chat(request: Request) -> Response:
        offer, (body, prompt, params) = await service.read(request, _read_chat)
        return await answer(request, offer, chat_shape, body, prompt, params)

    @router.post("/api/generate")
    async def generate(request: Request) -> Response:
        offer, (body, prompt, params) = await service.read(request, _read_generate)
        # A system prompt or stop strings show a model for chats, whose template may be only in its Modelfile.
        is_bare = body.is_bare and not offer.config.system_prompt and not offer.config.stop
        if isinstance(prompt, Chat) and is_bare and not await asyncio.to_thread(has_template, offer):
            prompt = body.prompt  # As at Ollama, a base model continues the text.
        return await answer(request, offer, generate_shape, body, prompt, params)


def _read_chat(fields: JsonObject, offer: Offer) -> tuple[ChatBody, Chat | None, SamplingParams]:
    fields = ChatBody.lift_options(fields)
    body = ChatBody(**fields)
    return body, body.chat(), body.params(fields, offer)


def _read_generate(fields: JsonObject, offer: Offer) -> tuple[GenerateBody, Prompt | None, SamplingParams]:
    fields = GenerateBody.lift_options(fields)
    body = GenerateBody(**fields)
    prompt = body.to_prompt()
    params = body.params(fields, offer)
    if not isinstance(prompt, Chat) and not params.stop:  # The engine gives the model's stop strings only to a chat.
        params = params.model_copy(update={"stop": list(offer.config.stop)})
    return body, prompt, params


async def _load_or_unload(service: Service, request: Request, offer: Offer, keep_alive: float | None) -> str:
    """This is all that a request with no input does. Returns its `done_reason`."""
    if keep_alive == 0:
        service.models.unload(offer)
        return "unload"
    await service.engine(request, offer, keep_alive)
    return "load"


def _add_embeddings(router: APIRouter, service: Service) -> None:
    async def run(request: Request, offer: Offer, body: EmbedBody, texts: list[str], watch: Stopwatch) -> list[Pooled]:
        if not texts:
            await _load_or_unload(service, request, offer, body.keep_alive)
            watch.on_loaded()
            return []
        client = await service.engine(request, offer, body.keep_alive)
        watch.on_loaded()
        return await unless_disconnected(request, client.pool_async(body.call(texts)))

    @router.post("/api/embed")
    async def embed(request: Request) -> Response:
        offer, body = await service.read(request, lambda fields, _: EmbedBody.read(fields))
        watch = Stopwatch()
        replies = await run(request, offer, body, body.input, watch)
        tokens = sum(one.prompt_tokens for one in replies)
        header = {"model": offer.name, **watch.durations(), "prompt_eval_count": tokens}
        return list_response(header, "embeddings", map(floats_of, replies))

    @router.post("/api/embeddings")
    async def embeddings(request: Request) -> Response:
        offer, body = await service.read(request, lambda fields, _: OlderEmbedBody.read(fields))
        replies = await run(request, offer, body, [body.prompt] if body.prompt else [], Stopwatch())
        return json_response({"embedding": floats_of(replies[0]) if replies else []})


def _add_listings(router: APIRouter, service: Service) -> None:
    # Front ends ask to be shown all models at once, and each vocabulary takes some 100 MB while it is read.
    one_at_a_time = ThreadPoolExecutor(1, "vsgl-show")

    @router.api_route("/api/tags", methods=["GET", "HEAD"])
    async def tags() -> Response:
        offers = await service.models.offered()
        return json_response({"models": await asyncio.to_thread(lambda: [listing.tag(offer) for offer in offers])})

    @router.post("/api/show")
    async def show(request: Request) -> Response:
        async with service.bodies.reading(request) as body:  # Older clients call the model `name`.
            offer = await service.models.find(body.fields.get("model") or body.fields.get("name"))
        shown = one_at_a_time.submit(listing.show, offer, service.context_length(offer))
        return json_response(await asyncio.wrap_future(shown))

    @router.get("/api/ps")
    async def ps() -> Response:
        running = [(one, service.context_length(one.offer)) for one in service.models.running()]
        return json_response({"models": await asyncio.to_thread(lambda: [listing.process(*pair) for pair in running])})

    @router.api_route("/api/version", methods=["GET", "HEAD"])
    async def versions() -> Response:
        return json_response({"version": OLLAMA_VERSION, "vsgl": version("vsgl")})

    @router.head("/")
    async def heartbeat() -> Response:
        """Ollama's command asks this before anything else. A GET is for the web page."""
        return Response()


def _add_refusal(router: APIRouter, path: str, remedy: str) -> None:
    @router.api_route(path, methods=["GET", "HEAD", "POST", "DELETE"])
    async def refuse() -> Response:
        return _error_response(remedy, 501)


def _error_response(message: str, status: int) -> Response:
    return json_response({"error": message}, status)


API = Api(_router, error_shapes={"/api/*": _error_response})
