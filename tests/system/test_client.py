import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vsgl
from support.servers import ENDLESS, wait_until
from vsgl import Client, EngineUnavailableError, InvalidRequestError, SamplingParams
from vsgl.protocol.outputs import join

SEEDED = SamplingParams(max_tokens=10, seed=0, ignore_eos=True)


def test_every_way_of_calling_gives_the_same_answer(client):
    expected = client.generate("hello", SEEDED)

    async def asynchronously():
        deltas = [delta async for delta in client.generate_stream("hello", SEEDED)]
        return [join(deltas), *await asyncio.gather(*(client.generate_async("hello", SEEDED) for _ in range(3)))]

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: client.generate("hello", SEEDED), range(16)))
    answers += [*asyncio.run(asynchronously()), client.generate(np.array(expected.prompt_token_ids), SEEDED)]
    assert all(answer.outputs == expected.outputs and answer.prompt == "hello" for answer in answers)
    times = expected.metrics
    assert times.arrival_time <= times.scheduled_time <= times.first_token_time <= times.finish_time
    assert times.queue_time == times.scheduled_time - times.arrival_time


def test_unseeded_requests_differ(client):
    params = SamplingParams(max_tokens=30, ignore_eos=True)
    assert client.generate("hello", params).outputs != client.generate("hello", params).outputs


def test_a_batch_comes_back_in_order_with_a_progress_bar(cramped, capsys):
    prompts = [[3 + index] * (1 + index % 5) for index in range(100)]
    outputs = cramped.generate_batch(prompts, SamplingParams(max_tokens=2))
    assert [output.prompt_token_ids for output in outputs] == prompts
    assert "100/100" in capsys.readouterr().err


def test_a_bad_prompt_in_a_batch_is_named_or_returned(client):
    with pytest.raises(InvalidRequestError, match="prompt 1: prompt is empty"):
        client.generate_batch(["hello", ""], ENDLESS, progress=False)
    good, *bad = client.generate_batch(["hello", "", "\ud83d"], SEEDED, progress=False, return_exceptions=True)
    assert good.finished and [type(error) for error in bad] == [InvalidRequestError] * 2


def test_leaving_a_stream_or_cancelling_a_call_aborts(client):
    async def cancelled():
        task = asyncio.create_task(client.generate_async("hello", ENDLESS))
        await asyncio.sleep(0)
        task.cancel()

    aborted = client.get_stats().requests_aborted
    for _ in client.stream("hello", ENDLESS):
        break
    asyncio.run(cancelled())
    assert client.get_stats().requests_aborted == aborted + 2


def test_a_client_that_goes_away_has_its_request_aborted(server, client):
    aborted = client.get_stats().requests_aborted
    with Client(port=server.port) as other:
        stream = other.stream("hello", ENDLESS)
        next(stream)
    wait_until(lambda: client.get_stats().requests_aborted == aborted + 1)
    with pytest.raises(EngineUnavailableError, match="closed"):
        list(stream)


def test_dropping_an_old_stream_spares_a_new_request_with_its_id(client):
    processed = client.get_stats().requests_processed
    old = client.stream("hello", SEEDED, "reused")
    next(old)
    wait_until(lambda: client.get_stats().requests_processed > processed)
    new = client.stream("hello", ENDLESS, "reused")
    next(new)
    aborted = client.get_stats().requests_aborted
    old.close()
    assert client.get_stats().requests_aborted == aborted
    new.close()


def test_a_timeout_stops_the_work(client):
    with pytest.raises(vsgl.TimeoutError, match=r"0\.1 s"):
        client.generate("hello", ENDLESS, timeout=0.1)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": ["one", "two"]}, "generate_batch"),
        ({"prompt": [None] * 200_000}, r"prompt\.0"),
        ({"prompt": "hello", "params": {5: -100}}, "SamplingParams"),
        ({"prompt": "x" * 34_000_000}, "limit is 33,554,432"),
        ({"prompt": "hello", "timeout": -1}, "timeout"),
        ({"prompt": "hello", "request_id": "x" * 300}, "request_id"),
    ],
    ids=["none", "strings", "nones", "params", "huge", "timeout", "id"],
)
def test_bad_arguments_are_named(client, arguments, named):
    with pytest.raises(InvalidRequestError, match=named):
        client.generate(**arguments)


def test_a_batch_needs_a_list_and_params_for_each(client):
    with pytest.raises(InvalidRequestError, match="not one string"):
        client.generate_batch("hello")
    with pytest.raises(InvalidRequestError, match="1 prompts but 2 SamplingParams"):
        client.generate_batch(["hello"], [SEEDED] * 2)


def test_with_no_engine_a_call_says_so(tmp_path):
    with Client(f"ipc://{tmp_path}/s") as nobody, pytest.raises(EngineUnavailableError, match="vsgl-launch"):
        nobody.generate("hello")
    with pytest.raises(InvalidRequestError, match="not a ZMQ address"):
        Client("http://127.0.0.1:30000")


def test_importing_vsgl_loads_nothing_heavy():
    code = "import sys, vsgl; print({'torch', 'numba', 'transformers', 'fastapi'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
