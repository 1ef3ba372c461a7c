"""Clients that send nonsense, too much, or never read. None may end a process or harm another's request."""

import asyncio
import json
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.servers import ENDLESS, raw_client, wait_until
from vsgl import InvalidRequestError, SamplingParams
from vsgl.protocol.calls import Reply, is_final
from vsgl.protocol.codec import decode

SEEDED = SamplingParams(max_tokens=5, seed=0, ignore_eos=True)

NUMBERS = st.integers(-(2**63), 2**64 - 1) | st.integers(-2, 340) | st.floats() | st.floats(0, 2)
ANYTHING = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(max_size=5) | st.binary(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5) | st.integers(0, 9), inner, max_size=3)
    ),
    max_leaves=6,
)
PARAMS = st.dictionaries(
    st.sampled_from(list(SamplingParams.model_fields)),
    NUMBERS
    | st.lists(NUMBERS | st.text(max_size=3), max_size=3)
    | st.dictionaries(st.integers(-1, 340), NUMBERS)
    | ANYTHING,
    max_size=3,
)
CHATS = st.fixed_dictionaries(
    {
        "messages": st.lists(
            st.fixed_dictionaries({"role": st.just("user") | ANYTHING, "content": ANYTHING}), max_size=2
        )
    },
    optional={"template_kwargs": st.dictionaries(st.sampled_from(["tools", "messages", "return_dict", "x"]), ANYTHING)},
)
GENERATES = st.fixed_dictionaries(
    {
        "type": st.just("Generate"),
        "request_id": st.text(max_size=3),
        "prompt": st.text(min_size=1) | st.lists(st.integers(0, 333), min_size=1) | CHATS,
        "params": PARAMS.map(lambda params: {"max_tokens": 3} | params),
        "timeout": st.just(0.2),
    }
)
OTHERS = st.fixed_dictionaries(
    {"type": st.sampled_from(["Generate", "AbortRequest", "FlushCache", "GetHealth", "GetStats", "Step"]) | ANYTHING},
    optional=dict.fromkeys(["request_id", "params", "timeout"], ANYTHING),
)


def replies_to(socket, call):
    replies = []
    while not replies or not is_final(replies[-1]):
        answered, data = socket.recv_multipart()
        if answered == call:
            replies.append(decode(data, Reply))
    return replies


def test_any_bytes_and_any_message_get_one_final_reply(server, client):
    expected = client.generate("hello", SEEDED)
    with raw_client(server.endpoint) as socket:

        @settings(max_examples=500)
        @given(data=GENERATES.map(msgpack.packb) | (OTHERS | ANYTHING).map(msgpack.packb) | st.binary())
        @example(data=b"\x91" * 100_000)
        @example(data=b"\x82\xa4type\xa8Generate\xaarequest_id" + b"\x91" * 1010 + b"\xc0")
        @example(data=msgpack.packb({"type": "Generate", "request_id": "", "prompt": "a", "params": {5: -100}}))
        def answered(data):
            socket.send(data)  # With no call id, so it is dropped.
            socket.send_multipart([b"call", data])
            assert getattr(replies_to(socket, b"call")[-1], "error", None) in (
                None,
                "InvalidRequestError",
                "TimeoutError",
            )

        answered()
    assert client.generate("hello", SEEDED).outputs == expected.outputs and client.get_stats().restarts == 0


def test_a_pickle_is_never_run(server, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with raw_client(server.endpoint) as socket:
        socket.send_multipart([b"call", pickle.dumps(Marker())])
        assert "msgpack" in replies_to(socket, b"call")[0].message
    assert not (tmp_path / "ran").exists()


def test_a_client_that_never_reads_is_cut_off_and_can_still_learn_why(server, client):
    aborted = client.get_stats().requests_aborted
    request = {"type": "Generate", "request_id": "deaf", "prompt": "hello", "params": {"n": 32, "ignore_eos": True}}
    with raw_client(server.endpoint, rcvhwm=1) as socket:
        socket.send_multipart([b"call", msgpack.packb(request)])
        wait_until(lambda: client.generate("hello", SEEDED) and client.get_stats().requests_aborted > aborted, 120)
        deltas = replies_to(socket, b"call")
    assert {piece.finish_reason for piece in deltas[-1].outputs} == {"abort"}


def test_a_thousand_requests_at_once_are_each_served_or_refused(server):
    body = json.dumps({"prompt": "hello", "max_tokens": 20, "ignore_eos": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"

    async def status():
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write((head + body).encode())
        response = await reader.read()
        writer.close()
        return int(response.split()[1])

    async def flood():
        return await asyncio.gather(*(status() for _ in range(1000)))

    statuses = Counter(asyncio.run(flood()))
    assert statuses.keys() <= {200, 429} and statuses[200] >= 320


def test_a_batch_of_ten_thousand_never_overflows_the_queue(client):
    failed = client.get_stats().requests_failed
    prompts = [[3 + index % 290, 3 + index // 290] for index in range(10_000)]
    outputs = client.generate_batch(prompts, SamplingParams(max_tokens=1), progress=False)
    assert [output.prompt_token_ids for output in outputs] == prompts
    assert client.get_stats().requests_failed == failed


def test_streams_flow_while_a_long_prompt_is_tokenized(client):
    stream = client.stream("hello", ENDLESS)
    next(stream)
    with ThreadPoolExecutor() as pool:
        refused = pool.submit(client.generate, "the quick brown fox " * 150_000)
        # Only a process that is not busy tokenizing can say that the prompt is waiting, and count tokens meanwhile.
        counts = set()
        while not refused.done():
            if (stats := client.get_stats()).current_queue_size:
                counts.add(stats.tokens_generated)
        with pytest.raises(InvalidRequestError, match="the context holds"):
            refused.result()
    stream.close()
    assert len(counts) > 5
