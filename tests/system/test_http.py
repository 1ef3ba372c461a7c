import json
import socket

import openai
import pytest

from support.checkpoints import ROWS
from support.oracle import random_tokens
from support.servers import wait_until
from vsgl import SamplingParams

GREEDY = {"prompt": "hello world", "max_tokens": 12, "temperature": 0}


@pytest.fixture
def api(server):
    with server.openai() as official:
        yield official


def test_the_official_client_gets_what_the_python_client_gets(api, client, tiny_long):
    (model,) = api.models.list()
    assert model.id == str(tiny_long) and api.models.retrieve(model.id) == model
    prompt = random_tokens(40, seed=0)
    expected = client.generate(prompt, SamplingParams(max_tokens=16, seed=4, logprobs=2)).outputs[0]
    response = api.completions.create(model=model.id, prompt=prompt, seed=4, logprobs=2)
    (choice,) = response.choices
    assert (choice.text, choice.token_ids) == (expected.text, expected.token_ids)
    assert choice.finish_reason == expected.finish_reason == "length"
    assert choice.logprobs.token_logprobs == [entry.logprob for entry in expected.logprobs]
    assert [max(top.values()) for top in choice.logprobs.top_logprobs] == [e.top[0].logprob for e in expected.logprobs]
    usage = response.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (40, 16, 56)
    assert usage.prompt_tokens_details.cached_tokens == 32


def test_a_stream_of_several_prompts_and_choices_joins_to_the_whole(api):
    request = {"model": "any", "prompt": ["hello", "the fox"], "n": 2, "seed": 1, "echo": True, "logprobs": 1}
    whole = api.completions.create(**request)
    *chunks, last = api.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert choice.text.startswith(request["prompt"][choice.index // 2])
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
        for name, values in choice.logprobs:
            assert [value for piece in pieces for value in getattr(piece.logprobs, name)] == values


@pytest.mark.parametrize("same", [{"temperature": 1e-4}, {"temperature": 1e-30}, {"temperature": 1, "top_k": 1}])
def test_the_edges_of_sampling_are_greedy(server, same):
    assert server.complete(**GREEDY | same)[1]["choices"] == server.complete(**GREEDY)[1]["choices"]


@pytest.mark.parametrize("top_k", [2**31, 0, -1])
def test_these_top_k_are_no_limit(server, top_k):
    request = {"prompt": "hello", "seed": 0, "temperature": 3}
    assert server.complete(**request, top_k=top_k)[1]["choices"] == server.complete(**request)[1]["choices"]


def test_null_and_unknown_fields_are_as_if_absent(server):
    nulls = dict.fromkeys([*SamplingParams.model_fields, "echo", "stream", "stream_options", "model", "timeout"])
    assert server.complete(**nulls | GREEDY, colour="red")[1]["choices"] == server.complete(**GREEDY)[1]["choices"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"min_tokens": 13}, "min_tokens"),
        ({"logit_bias": {str(ROWS): 1}}, f"logit_bias has token id {ROWS}"),
        ({"stop_token_ids": [None]}, "stop_token_ids"),
        ({"stop": "\ud83d"}, "stop"),
        ({"prompt": [-1]}, "token id -1"),
        ({"prompt": [2**70]}, str(2**70)),
        ({"prompt": [1.5]}, "prompt"),
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": ["hello", ""]}, "prompt is empty"),
        ({"prompt": None}, "prompt"),
        ({"prompt": ["hello", None]}, "got None"),
        ({"prompt": {"messages": []}}, "prompt"),
        ({"prompt": ["hello"] * 200, "n": 2}, "320"),
        ({"echo": True, "logprobs": 20, "n": 100}, "lower n"),
        ({"prompt": "\ud83d"}, "ud83d"),
        ({"stream_options": {"include_usage": "maybe"}}, "include_usage"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_field_is_a_400_that_names_it(server, bad, named, stream):
    status, body = server.complete(**GREEDY | bad, stream=stream)
    assert (status, body["error"]["type"]) == (400, "invalid_request_error")
    assert named in body["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 100_000], ids=lambda body: body[:20])
def test_a_body_that_is_not_a_json_object_is_a_400(server, body):
    status, answer = server.call("POST", "/v1/completions", body)
    assert status == 400 and "JSON" in answer["error"]["message"]


def test_a_body_saved_with_a_bom_is_read(server):
    assert server.call("POST", "/v1/completions", json.dumps(GREEDY).encode("utf-8-sig"))[0] == 200


def test_an_unknown_route_has_an_error_body(server):
    status, body = server.get("/v1/nothing")
    assert status == 404 and "/v1/nothing" in body["error"]["message"]
    assert server.get("/v1/models/another")[0] == 404


def test_a_body_that_is_too_large_is_refused_and_one_that_is_cut_off_harms_nothing(server):
    status, body = server.call("POST", "/v1/completions", b" " * (32 * 2**20 + 1))
    assert status == 400 and "limit of 33,554,432 bytes" in body["error"]["message"]
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 100")  # So the route is reading it.
    assert server.complete(**GREEDY)[0] == 200


def test_echo_with_no_output_scores_the_prompt(server):
    _, body = server.complete(prompt="hello world fox", echo=True, max_tokens=0, logprobs=1, top_k=1)
    (choice,) = body["choices"]
    logprobs = choice["logprobs"]
    assert (choice["text"], choice["finish_reason"], body["usage"]["completion_tokens"]) == (
        "hello world fox",
        "length",
        0,
    )
    assert (logprobs["tokens"], logprobs["text_offset"]) == (["hello", " world", " fox"], [0, 5, 11])
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert all(-100 < value < 0 for value in logprobs["token_logprobs"][1:])
    listed = server.complete(prompt="hello world fox", max_tokens=0, prompt_logprobs=0)[1]["choices"][0]
    assert [entry["logprob"] for entry in listed["prompt_logprobs"]] == logprobs["token_logprobs"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_the_request(server, client, stream):
    aborted = client.get_stats().requests_aborted
    connection = server.send(
        "POST", "/v1/completions", GREEDY | {"max_tokens": 99_000, "ignore_eos": True, "stream": stream}
    )
    wait_until(lambda: client.get_stats().requests_running)
    connection.close()
    wait_until(lambda: client.get_stats().requests_aborted == aborted + 1)


def test_a_timeout_is_a_504(server):
    status, body = server.complete(prompt="hello", max_tokens=99_000, ignore_eos=True, timeout=0.2)
    assert status == 504 and "0.2 s" in body["error"]["message"]


def test_an_error_after_the_first_token_is_the_streams_last_event(api):
    request = {
        "model": "any",
        "prompt": "hello",
        "max_tokens": 99_000,
        "extra_body": {"ignore_eos": True, "timeout": 2},
    }
    stream = api.completions.create(**request, stream=True)
    with pytest.raises(openai.APIError, match="timeout of 2 s"):
        list(stream)


def test_health_names_the_processes_and_stats_count_the_work(server):
    status, health = server.get("/health")
    assert (status, health["status"], health["state"], health["device"]) == (200, "healthy", "ready", "cpu")
    assert [process["role"] for process in health["processes"]] == ["tokenizer", "scheduler", "worker"]
    assert sorted(process["pid"] for process in health["processes"]) == sorted(server.children())
    before = server.get("/stats")[1]
    for _ in range(2):
        server.complete(prompt=random_tokens(40, seed=0), max_tokens=5, ignore_eos=True)
    after = server.get("/stats")[1]
    grown = {
        "requests_processed": 2,
        "tokens_generated": 10,
        "prompt_tokens": 80,
        "cached_tokens": 32,
        "pages_cached": 2,
    }
    assert after.keys() == server.client.get_stats().to_dict().keys()
    assert {name: after[name] - before[name] for name in grown} == grown
    assert after["cache_hit_rate"] == after["cached_tokens"] / after["prompt_tokens"]
