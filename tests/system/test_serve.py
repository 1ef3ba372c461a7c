"""`vsgl serve`, through its real processes. An answer must be that of a server with only that model."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import ollama
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.checkpoints import IM_START, copy_checkpoint, edit_json
from support.servers import KEY, VSGL, Served, home_with_no_models, is_gone, wait_until
from support.stores import put_in_lm_studio, put_in_ollama

SEEDED = {"prompt": list(range(3, 290)) * 2, "max_tokens": 8, "ignore_eos": True, "seed": 1, "logprobs": 1}
HI = [{"role": "user", "content": "hello"}]


def pids_of(health):
    return {process["role"]: process["pid"] for process in health["processes"]}


def test_looking_at_models_loads_none(served):
    before = served.loaded().keys()
    cards = {model.id: model.max_model_len for model in served.openai().models.list()}
    assert cards == {"one": 65536, "two": 1024, "tiny:latest": 1024}
    assert served.openai().models.retrieve("TINY").id == "tiny:latest"
    assert served.get("/watch?model=tiny")[1]["health"]["state"] == "uninitialized"
    for path in ("/stats", "/metrics", "/health"):
        status, body = served.get(f"{path}?model=tiny")
        assert status == 503 and "tiny:latest is not loaded" in body["error"]["message"]
    assert served.complete(model="tiny", prompt="a", temperature=-1)[0] == 400
    assert served.loaded().keys() == before


def test_a_name_that_is_not_offered_is_a_404_that_lists_those_that_are(served, tiny):
    for name in ("three", str(tiny), "HuggingFaceTB/SmolLM2-135M-Instruct", "../ollama", "\ud800"):
        for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/embeddings", "/api/chat"):
            status, body = served.call("POST", path, {"model": name, "messages": HI})
            assert status == 404 and "this server offers one, two, tiny:latest" in str(body)
    with pytest.raises(openai.NotFoundError):
        served.openai().models.retrieve("three")
    assert "names no model" in served.complete(prompt="a")[1]["error"]["message"]


def test_a_model_that_comes_into_a_store_is_offered_with_no_restart(served, tiny_gguf):
    good = put_in_lm_studio(served.home / ".lmstudio/models", "org/New-GGUF/new-Q4_K_M.gguf", tiny_gguf)
    bad = put_in_ollama(served.home / "ollama", "registry.ollama.ai/library/tuned/latest", tiny_gguf, adapter="a")
    try:
        assert served.openai().models.retrieve("new").id == "new"
        status, body = served.chat(model="tuned", messages=HI)
        assert status == 404 and "cannot run (its Modelfile has an ADAPTER" in body["error"]["message"]
    finally:
        good.unlink()
        bad.unlink()
    assert served.get("/v1/models/new")[0] == 404


def test_each_api_reaches_the_named_model_with_the_bits_of_a_server_of_its_own(served, server):
    status, answer = served.complete(model="one", **SEEDED)
    assert (status, answer["model"]) == (200, "one")
    assert answer["choices"] == server.complete(**SEEDED)[1]["choices"]
    assert served.anthropic().messages.create(model="one", messages=HI, max_tokens=2).model == "one"
    assert served.openai().responses.create(model="one", input="hello", max_output_tokens=2).model == "one"
    assert served.get("/stats?model=one")[1]["requests_processed"] >= 3
    assert served.get("/health?model=one")[1]["state"] == "ready"
    assert served.get("/watch?model=one")[1]["stats"]["requests_processed"] >= 3
    assert served.call("POST", "/flush_cache?model=one", {}) == (200, {"flushed": True})
    assert served.complete(model="one", **SEEDED)[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert "INFO one: KV cache of" in served.log


def test_twenty_first_requests_start_one_engine_whose_fault_or_stop_harms_no_other(served, server):
    assert served.complete(model="one", **SEEDED)[0] == 200
    others = served.loaded()["one"]["processes"]
    with closing(served.send("POST", "/v1/chat/completions", {"model": "tiny", "messages": HI})):
        wait_until(lambda: "tiny:latest" in served.loaded())  # This first caller then leaves.
    with ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(lambda _: served.chat(model="tiny", messages=HI, ignore_eos=True)[1], range(20)))
    assert served.log.count("tiny:latest: loading /") == 1
    # The Modelfile has made it greedy, has limited it to five tokens, and has given it a system prompt.
    assert len({tuple(answer["choices"][0]["token_ids"]) for answer in answers}) == 1
    prompt = server.client.tokenize([{"role": "system", "content": "Hi."}, *HI])
    assert (answers[0]["usage"]["prompt_tokens"], answers[0]["usage"]["completion_tokens"]) == (len(prompt), 5)

    # It has also given it a stop string, which a request's own replace, and a special token that ends an answer.
    dictated = {"model": "tiny", "messages": HI, "max_tokens": 20, "regex": "ab</a>cd"}
    texts = [served.chat(**dictated, stop=stop)[1]["choices"][0]["message"]["content"] for stop in (None, "d")]
    assert texts == ["ab", "ab</a>c"]
    ended = served.chat(model="tiny", messages=HI, logit_bias={IM_START: 100})[1]["choices"][0]
    assert (ended["token_ids"], ended["finish_reason"]) == ([IM_START], "stop")

    with closing(served.send("GET", "/metrics")) as connection:
        families = {one.name: one for one in text_string_to_metric_families(connection.getresponse().read().decode())}
    processed = {sample.labels["model"]: sample.value for sample in families["vsgl_requests_processed"].samples}
    assert processed["tiny:latest"] == 23 and processed["one"] > 0

    os.kill(pids_of(served.loaded()["tiny:latest"])["worker"], signal.SIGKILL)
    assert served.complete(model="one", **SEEDED)[0] == 200
    assert served.chat(model="tiny", messages=HI, ignore_eos=True)[1]["choices"] == answers[0]["choices"]
    pids = pids_of(served.loaded()["tiny:latest"]).values()
    client = ollama.Client(f"127.0.0.1:{served.port}")
    assert "tiny:latest" in [model.model for model in client.ps().models]
    client.generate("tiny", "hello", keep_alive="100ms")
    wait_until(lambda: "tiny:latest" not in served.loaded())
    assert all(map(is_gone, pids))
    assert served.loaded()["one"]["processes"] == others


def test_under_a_cap_models_take_turns_no_stream_is_cut_and_a_conversation_comes_back(tiny_long, tiny, tmp_path):
    flags = ["--memory-gb", 1, "--kv-cache-dir", tmp_path / "kv", "--threads", 1, "--api-key", KEY]
    with Served([f"a={tiny_long}", f"b={tiny}"], *flags, env=home_with_no_models(tmp_path)) as server:
        assert server.ready().get("/health?model=absent") == (200, {"status": "healthy"})
        server.headers = {"Authorization": f"Bearer {KEY}"}
        first = server.complete(model="a", **SEEDED)[1]
        endless = server.send("POST", "/v1/completions", SEEDED | {"model": "a", "max_tokens": -1, "stream": True})
        stream = endless.getresponse()
        waiting = server.send("POST", "/v1/completions", SEEDED | {"model": "b"})
        assert all(b'"error"' not in stream.readline() for _ in range(2000))
        assert [*server.loaded()] == ["a"]
        stream.close()
        endless.close()
        assert waiting.getresponse().status == 200
        assert [*server.loaded()] == ["b"]
        again = server.complete(model="a", **SEEDED)[1]
        assert again["choices"] == first["choices"]
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 560

        waiting = server.send("POST", "/v1/completions", SEEDED | {"model": "b"})
        wait_until(lambda: server.loaded().get("b", {}).get("processes"))
        children = [child.pid for child in psutil.Process(server.process.pid).children(recursive=True)]
        server.process.send_signal(signal.SIGTERM)
        assert waiting.getresponse().status == 503
        assert server.process.wait(60) == 0
        assert all(map(is_gone, children))
        assert "Traceback" not in server.log


def test_a_named_model_that_cannot_run_ends_the_command(tiny, tmp_path):
    edit_json(copy_checkpoint(tiny, tmp_path / "odd") / "config.json", model_type="whisper")
    command = [VSGL, "serve", "--port", "0", f"odd={tmp_path / 'odd'}"]
    ended = subprocess.run(command, env=home_with_no_models(tmp_path), capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1
    assert "cannot serve odd:" in ended.stderr and "whisper" in ended.stderr


def test_a_server_with_no_model_that_runs_says_how_to_get_one(tmp_path):
    put_in_ollama(tmp_path / "ollama", "registry.ollama.ai/library/large/cloud")
    (tmp_path / "own.toml").write_text("[tinny]\nthreads = 1")
    with Served([], "--config", tmp_path / "own.toml", env=home_with_no_models(tmp_path)) as server:
        assert "get one with vsgl pull" in server.ready().chat(model="a", messages=HI)[1]["error"]["message"]
        assert "a table for tinny" in server.log and "1 of the models on this machine cannot run" in server.log
