"""HTTP clients that read slowly or not at all, in front of a real engine, with the deadline made short."""

import gc
import http.client
import json
import socket
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from fastapi import Response

from support.apps import app_for
from support.servers import wait_until
from vsgl.api.completions.envelope import Envelope
from vsgl.api.http import connections
from vsgl.api.http.server import serving
from vsgl.runtime.config import EngineConfig


def answering(response):
    """An app that gives this response to every request."""
    return SimpleNamespace(routes=response, refuse=None)


@pytest.fixture
def post(monkeypatch):
    """Serves an app, and sends it a request from a client with little room for what it has not read."""
    monkeypatch.setattr(connections, "READ_SECONDS", 1)
    with ExitStack() as held:

        def post(app, **body):
            listener = held.enter_context(socket.create_server(("127.0.0.1", 0)))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**17)
            held.enter_context(serving(listener, app, EngineConfig()))
            connection = http.client.HTTPConnection("127.0.0.1")
            connection.sock = held.enter_context(socket.socket())
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.sock.connect(listener.getsockname())
            connection.request("POST", "/v1/completions", json.dumps(body))
            return connection

        yield post


def open_answers():
    gc.collect()
    return sum(type(one) is Envelope for one in gc.get_objects())


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_is_dropped_and_its_answer_is_freed(post, client, caplog, stream):
    aborted, answers = client.get_stats().requests_aborted, open_answers()
    size = {"max_tokens": 90_000} if stream else {"max_tokens": 200, "n": 8}
    app = app_for(client)
    connection = post(app, prompt="hello", stream=stream, logprobs=20, ignore_eos=True, **size)
    wait_until(lambda: "dropped an HTTP client" in caplog.text, 120)
    with pytest.raises(ConnectionResetError):
        connection.getresponse().read()
    wait_until(lambda: client.get_stats().requests_aborted == aborted + stream and open_answers() <= answers)


def test_a_client_that_never_reads_a_finished_answer_is_dropped(post, caplog):
    connection = post(answering(Response(bytes(2**22))))
    wait_until(lambda: "dropped an HTTP client" in caplog.text)
    with pytest.raises(ConnectionResetError):
        connection.getresponse().read()


def test_a_slow_reader_gets_all_of_its_answer(post, monkeypatch):
    """It is too slow for the system's buffer to ask for more in time, so its progress shows nowhere else."""
    monkeypatch.setattr(connections, "READ_SECONDS", 2)
    response = post(answering(Response(bytes(2**22)))).getresponse()
    received = 0
    for _ in range(60):
        received += len(response.read(1024))
        time.sleep(0.05)
    assert received + len(response.read()) == 2**22
