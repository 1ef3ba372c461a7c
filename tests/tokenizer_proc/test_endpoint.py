import msgpack
import pytest
import zmq

from support.servers import raw_client, wait_until
from vsgl import EngineError
from vsgl.protocol import network
from vsgl.protocol.calls import MetricsText, Reply
from vsgl.protocol.codec import decode
from vsgl.tokenizer_proc import endpoint as module
from vsgl.tokenizer_proc.endpoint import Endpoint


@pytest.fixture
def endpoint(monkeypatch, unused_port):
    monkeypatch.setattr(module, "UNREAD_REPLIES", 2)
    made = Endpoint(address := f"tcp://127.0.0.1:{unused_port}", None)
    made.address = address
    yield made
    made.socket.linger = 0
    network.close(made.socket)


def test_replies_that_a_client_had_no_room_for_reach_it_later_in_order(endpoint):
    with raw_client(endpoint.address, rcvhwm=1) as socket:
        socket.send_multipart([b"call", msgpack.packb({"type": "GetMetrics"})])
        ((caller, _, _),) = wait_until(lambda: list(endpoint.receive()))
        sent = 0
        while not endpoint.lost:
            endpoint.send(caller, MetricsText(f"{sent:<100000}"))
            sent += 1
        for number in range(sent):
            wait_until(lambda: endpoint.check([]) or socket.poll(10))
            assert int(decode(socket.recv_multipart()[1], Reply).text) == number


def test_a_flood_of_calls_is_taken_a_few_at_a_time(endpoint, monkeypatch):
    monkeypatch.setattr(module, "CALLS_AT_A_TIME", 1)
    with raw_client(endpoint.address) as socket:
        for call in (b"1", b"2"):
            socket.send_multipart([call, msgpack.packb({"type": "GetStats"})])
        for call in (b"1", b"2"):
            endpoint.socket.poll(30_000, zmq.POLLIN)
            assert [caller.call for caller, _, _ in endpoint.receive()] == [call]


def test_an_address_that_is_taken_is_named(endpoint):
    with pytest.raises(EngineError, match=f"cannot listen at {endpoint.address}: Address already in use"):
        Endpoint(endpoint.address, None)
