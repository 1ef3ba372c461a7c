"""The Python API: calls to a running engine over ZMQ. A `Client` is safe to share between threads and event loops."""

import asyncio
import contextlib
import uuid
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any, Self, cast

from vsgl.client.batching import run_batch
from vsgl.client.connection import Connection, Listener
from vsgl.client.pooling import run_embed, run_rerank, start_pooling
from vsgl.protocol import calls
from vsgl.protocol.calls import Chat, Infill
from vsgl.protocol.errors import EngineUnavailableError, Failure, InvalidRequestError
from vsgl.protocol.outputs import RequestOutput, join
from vsgl.protocol.params import SamplingParams
from vsgl.protocol.status import EngineStats, HealthStatus
from vsgl.protocol.validation import JsonObject, abbreviate
from vsgl.runtime.config import DEFAULT_PORT
from vsgl.runtime.host import port_endpoint
from vsgl.runtime.keys import find_shared_key

Prompt = str | Sequence[int] | Chat | Infill


class Client:
    """Talks to the engine at `endpoint`, or to the one that `vsgl-launch` started on `port`."""

    def __init__(self, endpoint: str | None = None, *, port: int = DEFAULT_PORT, shared_key: str | None = None) -> None:
        self.endpoint = endpoint or port_endpoint(port)
        key = find_shared_key(shared_key) if str(self.endpoint).startswith("tcp://") else None
        self._connection = Connection(self.endpoint, key)
        self._disconnect = weakref.finalize(self, self._connection.close)

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> RequestOutput:
        """Complete a text or a list of token ids."""
        return join(list(self.stream(prompt, params, request_id, timeout)))

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Yield the answer in deltas. Closing or dropping the iterator aborts the request."""
        replies: SimpleQueue[calls.Reply] = SimpleQueue()
        with self._open(_request(prompt, params, request_id, timeout), replies.put):
            while not (delta := _unwrap(replies.get())).finished:
                yield delta
        yield delta

    async def generate_async(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
    ) -> RequestOutput:
        """`generate` as a coroutine. Cancelling it aborts the request."""
        return join([delta async for delta in self.generate_stream(prompt, params, request_id, timeout)])

    async def generate_stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        *,
        announce: bool = False,
    ) -> AsyncGenerator[RequestOutput, None]:
        """`stream` as an async iterator. With `announce`, a delta with no outputs comes as soon as it is accepted."""
        replies, listener = _async_replies()
        with self._open(replace(_request(prompt, params, request_id, timeout), announce=announce), listener):
            while not (delta := _unwrap(await replies.get())).finished:
                yield delta
        yield delta

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        timeout: float | None = None,
        *,
        progress: bool = True,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Complete many prompts, as fast as the queue allows, and return their `RequestOutput`s in order.

        The first failure is raised, unless `return_exceptions` puts each error in its prompt's place.
        """
        if isinstance(prompts, str):
            raise InvalidRequestError("prompts must be a list of prompts, not one string")
        prompts = list(prompts)
        all_params = list(params) if isinstance(params, Sequence) else [params] * len(prompts)
        if len(all_params) != len(prompts):
            raise InvalidRequestError(f"there are {len(prompts)} prompts but {len(all_params)} SamplingParams")
        requests = [_request(prompt, own, None, timeout) for prompt, own in zip(prompts, all_params, strict=True)]
        health = self.get_health()
        window = health.max_concurrent + health.queue_capacity // 2  # This leaves half the queue to others.
        return run_batch(self._connection, requests, window, progress=progress, return_exceptions=return_exceptions)

    def chat(
        self,
        messages: Sequence[JsonObject],
        params: SamplingParams | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        *,
        stream: bool = False,
        chat_template_kwargs: JsonObject | None = None,
        tools: Sequence[JsonObject] | None = None,
        tool_choice: str | JsonObject | None = None,
    ) -> Any:
        """Answer a conversation through the model's chat template: a `RequestOutput`, or with `stream` its deltas."""
        run = self.stream if stream else self.generate
        return run(_chat(messages, chat_template_kwargs, tools, tool_choice), params, request_id, timeout)

    def chat_async(
        self,
        messages: Sequence[JsonObject],
        params: SamplingParams | None = None,
        request_id: str | None = None,
        timeout: float | None = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """`chat` for asyncio: a coroutine, or with `stream` an async iterator."""
        run = self.generate_stream if stream else self.generate_async
        return run(_chat(messages, **options), params, request_id, timeout)

    def chat_batch(
        self,
        conversations: Iterable[Sequence[JsonObject]],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        timeout: float | None = None,
        *,
        progress: bool = True,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[Any]:
        """`generate_batch` for conversations. The other keywords are those of `chat`."""
        chats = [_chat(messages, **options) for messages in conversations]
        return self.generate_batch(chats, params, timeout, progress=progress, return_exceptions=return_exceptions)

    def embed(
        self,
        input: str | Iterable[Any],
        *,
        dimensions: int | None = None,
        truncate: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """The embedding of a text or of token ids, as a list of floats. A list of either gives a list of embeddings."""
        return run_embed(self._connection, input, dimensions, truncate, timeout)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        instruction: str | None = None,
        truncate: bool = False,
        timeout: float | None = None,
    ) -> list[float]:
        """The score of each document, in their order. A document that suits the query better has a higher one."""
        return run_rerank(self._connection, query, documents, instruction, truncate, timeout)

    def tokenize(
        self, prompt: str | Sequence[JsonObject], *, add_special_tokens: bool = True, **options: Any
    ) -> list[int]:
        """The token ids of a text, or of the prompt that `chat` makes of these messages and keywords."""
        call = calls.Tokenize(prompt if isinstance(prompt, str) else _chat(prompt, **options), add_special_tokens)
        return cast(calls.Tokenized, self._ask(call)).token_ids

    def detokenize(self, token_ids: Iterable[int]) -> str:
        return cast(calls.Tokenized, self._ask(calls.Tokenize(list(token_ids)))).text

    def abort(self, request_id: str) -> None:
        """End one of this client's requests, with the finish reason "abort", unless it has ended already."""
        self._connection.call(calls.AbortRequest(request_id), lambda _: None)

    def flush_cache(self) -> None:
        """Free every cached page that no running request is using."""
        self._ask(calls.FlushCache())

    def get_health(self, timeout: float | None = None) -> HealthStatus:
        return cast(HealthStatus, self._ask(calls.GetHealth(), timeout))

    def get_stats(self) -> EngineStats:
        return cast(EngineStats, self._ask(calls.GetStats()))

    async def call_async(self, call: calls.Call) -> Any:
        """Make any call of the protocol that has one reply. The HTTP layer uses this."""
        replies, listener = _async_replies()
        self._connection.call(call, listener)
        return _unwrap(await replies.get())

    def pool_async(self, call: calls.Embed | calls.Rerank) -> asyncio.Future[list[calls.Pooled]]:
        """Make a call that has a reply for each input, as the HTTP layer does. Cancelling it aborts the request."""
        return asyncio.wrap_future(start_pooling(self._connection, call))

    def close(self) -> None:
        """Disconnect. The engine aborts this client's open requests."""
        self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _open(self, request: calls.Generate, listener: Listener) -> Iterator[None]:
        """Send a request, and abort it if its reader leaves early."""
        call_id = self._connection.call(request, listener)
        try:
            yield
        except BaseException:
            self._connection.cancel(call_id)
            raise

    def _ask(self, call: calls.Call, timeout: float | None = None) -> object:
        replies: SimpleQueue[calls.Reply] = SimpleQueue()
        self._connection.call(call, replies.put)
        try:
            return _unwrap(replies.get(timeout=timeout))
        except Empty:
            raise EngineUnavailableError(f"the engine did not answer within {timeout:g} s") from None


def _request(
    prompt: Prompt, params: SamplingParams | None, request_id: str | None, timeout: float | None
) -> calls.Generate:
    if not isinstance(params, SamplingParams | None):
        raise InvalidRequestError(f"params must be a SamplingParams, got {abbreviate(params)}")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list | dict):
        raise InvalidRequestError(
            "a prompt is text or token ids; use generate_batch for several, and chat for messages"
        )
    # The engine validates the rest, as it must for any client.
    wire_prompt: Any = list(prompt) if isinstance(prompt, range) else prompt
    if request_id is None:
        request_id = uuid.uuid4().hex
    return calls.Generate(request_id, wire_prompt, params or SamplingParams(), timeout)


def _chat(messages: Any, chat_template_kwargs: Any = None, tools: Any = None, tool_choice: Any = None) -> Chat:
    return Chat(messages, chat_template_kwargs or {}, tools or [], tool_choice or "auto")


def _async_replies() -> tuple[asyncio.Queue[calls.Reply], Listener]:
    """A queue on the running event loop, and a listener that fills it from the connection's thread."""
    replies: asyncio.Queue[calls.Reply] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def deliver(reply: calls.Reply) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is listening.
            loop.call_soon_threadsafe(replies.put_nowait, reply)

    return replies, deliver


def _unwrap(reply: calls.Reply) -> Any:
    if isinstance(reply, Failure):
        raise reply.exception()
    return reply
