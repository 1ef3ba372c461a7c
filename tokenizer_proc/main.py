"""The tokenizer process: a few asyncio loops that pass messages from the sockets to `Frontend`."""

import asyncio

import uvloop

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.messages import TokenBatch, ToScheduler
from vsgl.protocol.status import EngineState
from vsgl.protocol.supervision import ToTokenizer
from vsgl.protocol.transport import Inbox, Outbox
from vsgl.runtime.child import HEARTBEAT_SECONDS, ChildArgs, SupervisorLink
from vsgl.runtime.heap import release_freed_memory
from vsgl.tokenizer_proc import without_torch  # noqa: F401  # This must come before anything imports transformers.
from vsgl.tokenizer_proc.endpoint import Endpoint
from vsgl.tokenizer_proc.frontend import Frontend
from vsgl.tokenizer_proc.inputs.processor import InputProcessor


def serve(args: ChildArgs, supervisor: SupervisorLink) -> None:
    inbox = Inbox[ToTokenizer](args.address("tokenizer"), ToTokenizer)
    endpoint = Endpoint(args.endpoint, args.config.shared_key)
    inputs = InputProcessor(Checkpoint(args.checkpoint), args.config)
    frontend = Frontend(args.config, inputs, args.totals, Outbox[ToScheduler](), endpoint.send)
    release_freed_memory()
    uvloop.run(_run(inbox, endpoint, frontend, supervisor))
    endpoint.close()


async def _run(inbox: Inbox[ToTokenizer], endpoint: Endpoint, frontend: Frontend, supervisor: SupervisorLink) -> None:
    loops = [
        _receive_from_engine(inbox, frontend, supervisor),
        _receive_calls(endpoint, frontend),
        _abort_lost_clients(endpoint, frontend),
        _housekeeping(inbox, endpoint, frontend, supervisor),
    ]
    # The first loop returns at shutdown. The others end only if they raise.
    ended, _ = await asyncio.wait(map(asyncio.create_task, loops), return_when=asyncio.FIRST_COMPLETED)
    ended.pop().result()


async def _receive_from_engine(inbox: Inbox[ToTokenizer], frontend: Frontend, supervisor: SupervisorLink) -> None:
    while frontend.status.state is not EngineState.SHUTDOWN:
        message = await inbox.receive_async()
        if isinstance(message, TokenBatch):
            frontend.on_tokens(message)
        else:
            frontend.on_status(message)
            supervisor.send(frontend.report())


async def _receive_calls(endpoint: Endpoint, frontend: Frontend) -> None:
    tasks = set()  # The event loop holds its tasks only weakly.
    while True:
        caller, call, size = await endpoint.receive()
        task = asyncio.create_task(frontend.on_call(caller, call, size))
        tasks.add(task)
        task.add_done_callback(tasks.discard)


async def _abort_lost_clients(endpoint: Endpoint, frontend: Frontend) -> None:
    while True:
        frontend.abort_client(await endpoint.lost_clients.get())


async def _housekeeping(
    inbox: Inbox[ToTokenizer], endpoint: Endpoint, frontend: Frontend, supervisor: SupervisorLink
) -> None:
    while True:
        supervisor.heartbeat()
        supervisor.send(frontend.report())
        inbox.bind_again_if_removed()
        endpoint.bind_again_if_removed()
        endpoint.probe(client for client, _ in frontend.requests)
        if frontend.status.memory.low:
            frontend.control.relieve_memory()
            frontend.inputs.forget_images()
        await asyncio.sleep(HEARTBEAT_SECONDS / 2)
