import asyncio
import select
import time

import msgpack
import pytest

from support.servers import raw_client
from vsgl import EngineError
from vsgl.protocol.calls import MetricsText, Reply
from vsgl.protocol.codec import decode
from vsgl.tokenizer_proc import endpoint as module
from vsgl.tokenizer_proc.endpoint import CALLS_PER_TURN, Endpoint


@pytest.fixture
def endpoint(request, monkeypatch, unused_port):
    monkeypatch.setattr(module, "MAX_UNREAD_REPLIES", getattr(request, "param", 1000))
    made = Endpoint(f"tcp://127.0.0.1:{unused_port}", None)
    yield made
    made.socket.linger = 0
    made.close()


@pytest.mark.parametrize("endpoint", [2], indirect=True, ids=["room for two replies"])
async def test_replies_that_a_client_had_no_room_for_reach_it_later_in_order(endpoint):
    with raw_client(endpoint.address, rcvhwm=1) as socket:
        socket.send_multipart([b"call", msgpack.packb({"type": "GetMetrics"})])
        caller, _, _ = await endpoint.receive()
        sent = 0
        while endpoint.lost_clients.empty():
            endpoint.send(caller, MetricsText(f"{sent:<100000}"))
            sent += 1
        for number in range(sent):
            while not socket.poll(10):
                endpoint.probe([])
            assert int(decode(socket.recv_multipart()[1], Reply).text) == number


async def test_other_tasks_get_turns_during_a_flood_of_calls(endpoint):
    received, turns = [], [0]

    async def other_task():
        while True:
            turns.append(len(received))
            await asyncio.sleep(0)

    with raw_client(endpoint.address) as socket:
        for call in range(500):
            socket.send_multipart([b"%d" % call, msgpack.packb({"type": "GetStats"})])
        other = asyncio.create_task(other_task())
        for _ in range(500):
            caller, _, _ = await endpoint.receive()
            received.append(int(caller.call_id))
        other.cancel()
    assert received == list(range(500))
    assert max(after - before for before, after in zip(turns, [*turns[1:], 500], strict=True)) <= CALLS_PER_TURN


async def test_a_call_that_arrives_just_before_a_send_is_not_missed(endpoint):
    with raw_client(endpoint.address) as socket:
        socket.send_multipart([b"first", msgpack.packb({"type": "GetStats"})])
        caller, _, _ = await endpoint.receive()
        second = asyncio.create_task(endpoint.receive())
        await asyncio.sleep(0.01)
        socket.send_multipart([b"second", msgpack.packb({"type": "GetStats"})])
        select.select([endpoint.socket.FD], [], [], 30)  # The call has arrived, and the event loop has not seen it.
        time.sleep(0.01)  # During a send, ZMQ checks for pending events only if it has not just done so.
        endpoint.send(caller, MetricsText(""))
        assert (await asyncio.wait_for(second, 5))[0].call_id == b"second"


def test_an_address_that_is_taken_is_named(endpoint):
    with pytest.raises(EngineError, match=f"cannot listen at {endpoint.address}: Address already in use"):
        Endpoint(endpoint.address, None)
