"""The tokenizer process: a loop of sockets around `Frontend`."""

import os
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import zmq

from vsgl.protocol import network
from vsgl.protocol.calls import Reply
from vsgl.protocol.child import PULSE_SECONDS, Orders, Parent
from vsgl.protocol.deep import deep_thread
from vsgl.protocol.messages import Status, TokenBatch, ToScheduler, ToTokenizer
from vsgl.protocol.status import EngineState
from vsgl.protocol.transport import Inbox, Outbox
from vsgl.tokenizer_proc.endpoint import Endpoint
from vsgl.tokenizer_proc.frontend import Frontend
from vsgl.tokenizer_proc.intake import Intake
from vsgl.tokenizer_proc.request import Caller

TICK_SECONDS = 0.05  # How often deadlines are checked while requests are open.


class SocketLinks:
    def __init__(self, orders: Orders) -> None:
        self.endpoint = Endpoint(orders.endpoint, network.shared_key())
        self.scheduler: Outbox[ToScheduler] | None = None
        self.background = deep_thread()
        self.finished: deque[Callable[[], None]] = deque()
        self.ear, self.bell = os.pipe()  # A byte for each entry of `finished`.

    def reply(self, caller: Caller, reply: Reply) -> None:
        self.endpoint.send(caller, reply)

    def connect(self, scheduler: str) -> None:
        if self.scheduler:
            self.scheduler.close()
        self.scheduler = Outbox[ToScheduler](scheduler)

    def to_scheduler(self, message: ToScheduler) -> None:
        assert self.scheduler
        self.scheduler.send(message)

    def in_background(self, work: Callable[[], Callable[[], None]]) -> None:
        def run() -> None:
            self.finished.append(work())
            os.write(self.bell, b".")

        self.background.submit(run)


def serve(orders: Orders, parent: Parent) -> None:
    inbox = Inbox[ToTokenizer](orders.address("tokenizer"), ToTokenizer)
    links, intake = SocketLinks(orders), Intake(Path(orders.checkpoint), orders.config)
    endpoint, frontend = links.endpoint, Frontend(orders.config, intake, links, orders.totals)
    poller = zmq.Poller()
    for source in (inbox.socket, endpoint.socket, links.ear):
        poller.register(source, zmq.POLLIN)
    next_check = 0.0

    while frontend.status.state is not EngineState.SHUTDOWN:
        parent.pulse()
        ready = dict(poller.poll(int(1000 * (TICK_SECONDS if frontend.requests else PULSE_SECONDS))))
        for message in inbox.drain():
            match message:
                case TokenBatch():
                    frontend.on_tokens(message)
                case Status():
                    frontend.on_status(message)
                    parent.send(frontend.report())
        for caller, call, size in endpoint.receive():
            frontend.on_call(caller, call, size)
        if links.ear in ready:
            os.read(links.ear, 1)
            links.finished.popleft()()
        frontend.expire()
        if time.monotonic() >= next_check:
            endpoint.check(client for client, _ in frontend.requests)
            frontend.relieve_memory()
            parent.send(frontend.report())
            next_check = time.monotonic() + PULSE_SECONDS / 2
        while endpoint.lost:
            frontend.drop_client(endpoint.lost.pop())
        if frontend.status.state is EngineState.DRAINING and not frontend.requests:
            parent.send(frontend.report())
    network.close(endpoint.socket)
