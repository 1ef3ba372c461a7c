"""The HTTP server's deadlines and caps, made small, in front of an app that only reads a body."""

import http.client
import json
import socket
from contextlib import ExitStack

import pytest

from support.apps import app_for
from support.servers import wait_until
from vsgl.api import routes
from vsgl.api.http import bodies, connections
from vsgl.api.http.server import serving
from vsgl.protocol.calls import Tokenized
from vsgl.runtime.config import EngineConfig

BODY = b'{"prompt": "a"}'


class Tokenizing:
    async def call_async(self, call):
        return Tokenized(call.prompt, [1], 9)


@pytest.fixture(scope="module")
def reader():
    return bodies.BodyReader()


@pytest.fixture
def connect(reader, monkeypatch):
    monkeypatch.setattr(routes, "BodyReader", lambda: reader)
    app = app_for(Tokenizing())
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        serving(listener, app, EngineConfig()),
        ExitStack() as held,
    ):

        def connect(data=b""):
            connection = held.enter_context(socket.create_connection(listener.getsockname(), timeout=30))
            connection.sendall(data)
            return connection

        yield connect


def head(length):
    return b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % length


def answer(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read()).get("error", {}).get("message")


def test_headers_have_a_deadline_and_a_request_that_has_begun_outlives_it(connect, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 1)
    begun = connect(head(len(BODY)))
    silent, slow = connect(), connect(b"POST /tok")
    assert silent.recv(1) == slow.recv(1) == b""
    begun.sendall(BODY)
    assert answer(begun) == (200, None)
    begun.sendall(b"POST /tok")  # The next request on the same connection has the deadline too.
    assert begun.recv(1) == b""


def test_a_body_has_a_deadline(connect, reader, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.1)
    status, message = answer(connect(head(99) + b"{"))
    assert status == 408 and "did not arrive" in message and reader.held_bytes == 0


def test_at_the_cap_an_idle_connection_gives_way_and_a_busy_one_does_not(connect, reader, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 2)
    busy = connect(head(len(BODY)) + BODY[:1])
    wait_until(lambda: reader.held_bytes == 1)
    idle = connect()
    newcomer = connect(head(len(BODY)) + BODY[:1])
    assert idle.recv(1) == b""
    wait_until(lambda: reader.held_bytes == 2)
    assert answer(connect()) == (429, "the server has too many connections; try again")
    for connection in (busy, newcomer):
        connection.sendall(BODY[1:])
        assert answer(connection) == (200, None)


def test_uploads_that_stop_halfway_hold_bounded_memory_and_keep_no_small_request_out(connect, reader, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 150_000)
    large = BODY.ljust(100_000)
    stopped = connect(head(200_000) + large)
    wait_until(lambda: reader.held_bytes == len(large))
    status, message = answer(connect(head(len(large)) + large))
    assert status == 429 and "150,000 bytes" in message
    assert answer(connect(head(len(BODY)) + BODY)) == (200, None)
    stopped.close()
    wait_until(lambda: reader.held_bytes == 0)
    assert answer(connect(head(len(large)) + large)) == (200, None)
