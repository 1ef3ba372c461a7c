"""The client against an engine that the test plays."""

import os
import secrets
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue

import pytest
import zmq

import vsgl
from vsgl import Client, EngineError, EngineUnavailableError, QueueFullError, RequestMetrics, RequestOutput
from vsgl.client.batching import run_batch
from vsgl.client.connection import LARGE_BYTES, Connection
from vsgl.protocol import tcp
from vsgl.protocol.calls import Call, Cancel, Done, Generate, GetStats
from vsgl.protocol.codec import decode, encode
from vsgl.protocol.errors import Failure


@pytest.fixture
def engine():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        socket.bind("tcp://127.0.0.1:*")
        yield socket


def answer(engine, reply):
    client, call, data = engine.recv_multipart()
    engine.send_multipart([client, b"", encode(Done())])  # As when it checks that the client is there.
    engine.send_multipart([client, call, encode(reply)])
    return decode(data, Call)


def test_a_batch_tries_again_when_other_clients_have_filled_the_queue(engine):
    connection, request = Connection(engine.last_endpoint.decode(), None), Generate("one", "hello")
    output = RequestOutput("one", [], True, 0, RequestMetrics(0))
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(run_batch, connection, [request], 1, progress=False, return_exceptions=False)
        assert answer(engine, Failure.of(QueueFullError("full"))) == answer(engine, output) == request
        assert batch.result() == [output]
    connection.close()


def test_a_batch_times_out_while_other_clients_keep_the_queue_full(engine):
    connection = Connection(engine.last_endpoint.decode(), None)
    requests = [Generate(str(number), "hello", timeout=0.6) for number in range(100)]
    timeouts = []
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(run_batch, connection, requests, 100, progress=False, return_exceptions=True)
        while not batch.done():
            if engine.poll(10):
                timeouts.append(answer(engine, Failure.of(QueueFullError("full"))).timeout)
    connection.close()
    assert all(isinstance(error, vsgl.TimeoutError) and "0.6 s" in str(error) for error in batch.result())
    assert timeouts[0] == 0.6 and all(0 < left < 0.6 for left in timeouts[100:])  # The wait counts towards it.


def test_a_listener_that_raises_hears_of_it_and_only_its_call_ends(engine):
    connection, replies = Connection(engine.last_endpoint.decode(), None), SimpleQueue()

    def broken(reply):
        replies.put(reply)
        raise KeyError("a bug")

    connection.call(GetStats(), replies.put)
    client, neighbour, _ = engine.recv_multipart()
    connection.call(Generate("one", "hello"), broken)
    answer(engine, delta := RequestOutput("one", [], False, 0, RequestMetrics(0)))
    assert replies.get(timeout=30) == delta and "a bug" in replies.get(timeout=30).message
    assert answer(engine, Done()) == Cancel()
    engine.send_multipart([client, neighbour, encode(Done())])
    assert replies.get(timeout=30) == Done()
    connection.close()


@pytest.mark.parametrize("size", [1, LARGE_BYTES + 1])
def test_a_reply_that_cannot_be_read_is_an_error(engine, size):
    with ThreadPoolExecutor() as pool, Client(engine.last_endpoint.decode()) as client:
        stats = pool.submit(client.get_stats)
        engine.send_multipart([*engine.recv_multipart()[:2], b"\xc1" * size])
        assert isinstance(stats.exception(timeout=30), EngineError)


def test_callers_hear_of_a_fault_in_the_reader_thread_and_the_client_works_afterwards(engine, monkeypatch):
    mended = threading.Event()

    def connect(*arguments, usual=tcp.connect):
        if not mended.is_set():
            raise OSError("too many open files")
        usual(*arguments)

    with ThreadPoolExecutor() as pool, Client(engine.last_endpoint.decode()) as client:
        monkeypatch.setattr(tcp, "connect", connect)
        stats = pool.submit(client.get_stats)
        engine.send_multipart([*engine.recv_multipart(), b"a frame too many"])
        assert "the client failed" in str(stats.exception(timeout=30))
        assert "too many open files" in str(pool.submit(client.get_stats).exception(timeout=30))
        mended.set()
        flushed = pool.submit(client.flush_cache)
        answer(engine, Done())
        flushed.result(timeout=30)


@pytest.fixture
def slow_decoding(monkeypatch):
    """A large reply is not decoded until this event is set. Its `begun` is set once one is waiting for that."""
    finish = threading.Event()
    finish.begun = threading.Event()

    def slowly(data, kinds):
        if len(data) > LARGE_BYTES:
            finish.begun.set()
            assert finish.wait(30)
        return decode(data, kinds)

    monkeypatch.setattr("vsgl.client.connection.decode", slowly)
    return finish


def delta_of(size, finished=False):
    return RequestOutput("x" * size, [], finished, 0, RequestMetrics(0))


def send_before_a_neighbour(engine, connection, deltas):
    """Open a call and send it these replies. Returns its queue once a neighbour's later reply has been delivered."""
    replies, neighbour = SimpleQueue(), SimpleQueue()
    connection.call(Generate("one", "hello"), replies.put)
    caller = engine.recv_multipart()[:2]
    for delta in deltas:
        engine.send_multipart([*caller, encode(delta)])
    connection.call(GetStats(), neighbour.put)
    answer(engine, Done())
    assert neighbour.get(timeout=10) == Done()
    return replies


@pytest.mark.parametrize("engine_leaves", [False, True])
def test_a_large_reply_holds_back_only_the_later_replies_of_its_own_call(engine, slow_decoding, engine_leaves):
    connection = Connection(engine.last_endpoint.decode(), None)
    deltas = [delta_of(LARGE_BYTES), delta_of(1), delta_of(2 * LARGE_BYTES), delta_of(2), delta_of(3, finished=True)]
    replies = send_before_a_neighbour(engine, connection, deltas)
    if engine_leaves:
        engine.close()
    with pytest.raises(Empty):
        replies.get(timeout=0.2)
    slow_decoding.set()
    assert [replies.get(timeout=30) for _ in deltas] == deltas
    connection.close()
    assert replies.empty()


def test_a_call_that_fails_while_its_reply_is_decoded_gets_nothing_more(engine, slow_decoding):
    connection = Connection(engine.last_endpoint.decode(), None)
    replies = send_before_a_neighbour(engine, connection, [delta_of(LARGE_BYTES), delta_of(1)])
    connection.call(GetStats(), lambda _: None)
    engine.send_multipart([*engine.recv_multipart(), b"a frame too many"])
    assert "the client failed" in replies.get(timeout=30).message
    slow_decoding.set()
    later = send_before_a_neighbour(engine, connection, [last := delta_of(LARGE_BYTES, finished=True)])
    assert later.get(timeout=30) == last and replies.empty()
    connection.close()


def test_closing_during_a_decode_ends_the_call_and_leaves_no_thread(engine, slow_decoding):
    before = set(threading.enumerate())
    connection = Connection(engine.last_endpoint.decode(), None)
    replies = send_before_a_neighbour(engine, connection, [delta_of(LARGE_BYTES)])
    assert slow_decoding.begun.wait(30)
    with ThreadPoolExecutor() as pool:
        pool.submit(connection.close)
        assert replies.get(timeout=10).message == "this client is closed"
        slow_decoding.set()
    assert replies.empty() and set(threading.enumerate()) <= before


def test_health_gives_up_on_an_engine_that_does_not_answer(engine):
    with Client(engine.last_endpoint.decode()) as client, pytest.raises(EngineUnavailableError, match=r"within 0\.1 s"):
        client.get_health(timeout=0.1)


def test_its_own_thread_can_close_a_connection_and_later_calls_hear_of_it(engine):
    """As when the garbage collector runs there, and finds a dropped client."""
    connection, replies = Connection(engine.last_endpoint.decode(), None), SimpleQueue()
    unanswered = connection.call(GetStats(), replies.put)
    connection.call(GetStats(), lambda _: connection.close())
    engine.recv_multipart()
    answer(engine, Done())
    assert replies.get(timeout=30).message == "this client is closed"
    connection.cancel(unanswered)
    connection.call(GetStats(), replies.put)
    assert replies.get(timeout=30).message == "this client is closed" and replies.empty()


def test_a_folder_of_sockets_that_is_somebody_elses_is_refused(monkeypatch):
    stranger = 2**40 + secrets.randbits(32)  # No user has it, so the folder is this test's own.
    with monkeypatch.context() as patch, pytest.raises(EngineError, match="only you can open"):
        patch.setattr(os, "getuid", lambda: stranger)
        Client()
    shutil.rmtree(f"/tmp/vsgl-{stranger}")
