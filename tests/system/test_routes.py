"""The routes beside generation, and the key in front of them all."""

from pathlib import Path

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.checkpoints import IM_START, ROWS
from support.oracle import random_tokens
from support.servers import KEY
from vsgl import SamplingParams

ROUTES = [
    "/stats",
    "/watch",
    "/metrics",
    "/v1/models",
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/tokenize",
    "/flush_cache",
]


def scrape(server):
    response = server.send("GET", "/metrics").getresponse()
    assert response.getheader("Content-Type").startswith("text/plain")
    families = text_string_to_metric_families(response.read().decode())
    return {sample.name.removeprefix("vsgl_"): sample.value for family in families for sample in family.samples}


@pytest.mark.parametrize("header", [None, "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"])
def test_every_route_but_health_needs_the_key(agent, monkeypatch, header):
    with monkeypatch.context() as patch:
        patch.setattr(agent, "headers", {"Authorization": header} if header else {})
        assert {agent.call(method, route)[0] for route in [*ROUTES, "/other"] for method in ("GET", "POST")} == {401}
        assert agent.get("/health") == (200, {"status": "healthy"})
    assert len(agent.get("/health")[1]["processes"]) == 3


def test_neither_the_key_nor_a_prompt_is_logged(agent):
    with agent.openai("wrong") as official, pytest.raises(openai.AuthenticationError):
        official.models.list()
    for extra in ({}, {"regex": "(my secret"}, {"regex": r"[^\s\S]|my secret[^\s\S]"}):
        agent.complete(prompt="my secret", **extra)
    assert "secret" not in agent.log and KEY not in agent.log


def test_metrics_count_every_clients_requests(server, client):
    before = scrape(server)
    client.generate(random_tokens(40, seed=0), SamplingParams(max_tokens=5, ignore_eos=True))
    server.complete(prompt=random_tokens(40, seed=0), max_tokens=5, n=2, ignore_eos=True)
    after, stats = scrape(server), client.get_stats()
    grown = {"prompt_tokens_total": 80, "cached_tokens_total": 32, "generated_tokens_total": 15}
    grown |= {f"{name}_seconds_count": 2 for name in ("queue_time", "time_to_first_token", "request_duration")}
    grown |= {"time_between_tokens_seconds_count": 12, "preemptions_total": 0, "restarts_total": 0}
    assert {name: after[name] - before[name] for name in grown} == grown
    queued, first, whole = (
        after[f"{name}_seconds_sum"] - before[f"{name}_seconds_sum"]
        for name in ("queue_time", "time_to_first_token", "request_duration")
    )
    assert 0 < queued < first < whole
    assert (after["pages"], after["pages_cached"], after["cache_hit_rate"]) == (25_000, 2, stats.cache_hit_rate)
    assert after["memory_resident_bytes"] > 10**8


def test_flush_cache_empties_it(server):
    server.complete(prompt=random_tokens(40, seed=0), max_tokens=1)
    assert server.get("/stats")[1]["pages_cached"] == 2
    assert server.call("POST", "/flush_cache")[0] == 200 and server.get("/stats")[1]["pages_cached"] == 0


def test_tokenize_and_detokenize_are_the_tokenizers(server, hf_tokenizer):
    for text in ("", "hello 語<|im_end|>"):
        ids = hf_tokenizer.encode(text)
        expected = {"tokens": ids, "count": len(ids), "max_model_len": 100_000}
        assert server.call("POST", "/tokenize", {"prompt": text}) == (200, expected)
        assert server.call("POST", "/detokenize", {"tokens": ids}) == (200, {"prompt": text})
    for route, bad in [("/tokenize", {}), ("/tokenize", {"prompt": "\ud83d"}), ("/detokenize", {"tokens": [ROWS]})]:
        assert server.call("POST", route, bad)[0] == 400
    assert "tokens.0" in server.call("POST", "/detokenize", {"tokens": ["a"]})[1]["error"]["message"]
    begun = {"messages": [{"role": "assistant", "content": "hello"}], "continue_final_message": True}
    assert server.call("POST", "/tokenize", begun)[1]["tokens"] == hf_tokenizer.encode("<|im_start|>assistant\nhello")


def test_offsets_follow_the_text_past_partial_and_special_tokens(server):
    logprobs = server.complete(prompt="é!", regex="語a", echo=True, logprobs=0)[1]["choices"][0]["logprobs"]
    assert logprobs["text_offset"] == [0, 0, 1, 2, 2, 2, 3, 4]
    assert logprobs["tokens"][:3] == ["bytes:\\xc3", "bytes:\\xa9", "!"]
    _, body = server.complete(prompt="ab", logit_bias={IM_START: 100}, logprobs=0, max_tokens=3)
    assert body["choices"][0]["logprobs"]["text_offset"] == [2, 2, 2]


def test_a_later_prompts_refusal_is_still_a_status(server):
    status, body = server.complete(prompt=["hello", "~" * 100_001], stream=True, max_tokens=99_000, ignore_eos=True)
    assert status == 400 and "100,001 tokens" in body["error"]["message"]


@pytest.mark.skipif(not psutil.LINUX, reason="reads the peak from /proc")
def test_logprobs_of_a_long_prompt_take_little_memory(agent):
    def kilobytes(pid, name):
        return int(Path(f"/proc/{pid}/status").read_text().split(f"{name}:")[1].split()[0])

    pids = [agent.process.pid, *agent.children()]
    before = sum(kilobytes(pid, "VmRSS") for pid in pids)
    _, body = agent.complete(prompt=random_tokens(4096, seed=0), echo=True, logprobs=1, max_tokens=1)
    assert len(body["choices"][0]["logprobs"]["token_logprobs"]) == 4097
    assert sum(kilobytes(pid, "VmHWM") for pid in pids) - before < 500_000


def test_a_foreign_page_cannot_make_a_keyless_server_work(server, monkeypatch):
    before = server.client.get_stats().requests_processed
    monkeypatch.setattr(server, "headers", {"Origin": "https://other.example"})
    status, body = server.complete(prompt="hello")
    assert status == 403 and "--allowed-origins" in body["error"]["message"]
    assert server.client.get_stats().requests_processed == before


def test_a_listed_page_gets_its_preflight_without_the_key_and_can_read_a_refusal(agent, monkeypatch):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key, x-stainless-os"}
    monkeypatch.setattr(agent, "headers", {"Origin": "https://app.example", **asked})
    preflight = agent.send("OPTIONS", "/v1/messages").getresponse()
    assert (preflight.status, preflight.getheader("Access-Control-Allow-Headers")) == (200, "x-api-key, x-stainless-os")
    for key, status in [("wrong", 401), (KEY, 200)]:
        monkeypatch.setattr(agent, "headers", {"Origin": "https://app.example", "x-api-key": key})
        response = agent.send("GET", "/v1/models").getresponse()
        assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (status, "https://app.example")


def test_the_served_name_stands_for_the_model(agent):
    answers = [agent.get("/v1/models")[1]["data"][0]["id"], agent.get("/v1/models/agent")[1]["id"]]
    assert [*answers, agent.complete(prompt="hello", max_tokens=1)[1]["model"]] == ["agent"] * 3
