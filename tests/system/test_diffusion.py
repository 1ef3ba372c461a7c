import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from support.checkpoints import QWEN_TOKENIZER
from support.diffusion import END_OF_TURN, MASK, denoise, write_diffusion
from support.oracle import random_tokens
from support.servers import Launched, wait_until
from vsgl import Engine, InvalidRequestError, SamplingParams
from vsgl import TimeoutError as RequestTimeout
from vsgl.protocol.outputs import join

FAMILIES = ["llada", "sdar"]
EXACT = {"temperature": 0, "ignore_eos": True}
CASES = [
    (random_tokens(3, seed=0), {"max_tokens": 14, "block_length": 4}),
    (random_tokens(70, seed=1), {"max_tokens": 24, "block_length": 8, "steps_per_block": 3}),
    (random_tokens(70, seed=1)[:65], {"max_tokens": 40, "block_length": 32, "confidence_threshold": 0.5}),
    ([*random_tokens(70, seed=1)[:40], MASK], {"max_tokens": 9, "block_length": 3, "steps_per_block": 1}),
]


@cache
def expected(model, **more):
    return [denoise(model, prompt, **settings | more) for prompt, settings in CASES]


def gist(output):
    return output.outputs[0].token_ids, output.metrics.denoise_passes


def all_together(client, cases=CASES):
    each = [SamplingParams(**EXACT, **settings) for _, settings in cases]
    return [gist(output) for output in client.generate_batch([prompt for prompt, _ in cases], each, progress=False)]


def with_a_kill(server, cases):
    """Every case is under way when a worker dies."""
    streams = [server.client.stream(prompt, SamplingParams(**EXACT, **settings)) for prompt, settings in cases]
    worker, firsts = server.child("worker-0"), [next(stream) for stream in streams]
    os.kill(worker, signal.SIGKILL)
    return [gist(join([first, *stream])) for first, stream in zip(firsts, streams, strict=True)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: write_diffusion(family, tmp_path_factory.mktemp(family)) for family in FAMILIES}


@pytest.fixture(scope="module", params=FAMILIES)
def shared(request, models):
    flags = "--dtype", "float32", "--kv-cache-tokens", 640, "--threads", 1
    with Launched(models[request.param], *flags) as server:
        server.model, server.family = models[request.param], request.param
        yield server.ready()


@pytest.fixture
def served(shared):
    yield from shared.lent()


def test_tokens_and_passes_are_the_naive_samplers_alone_cached_and_together(served):
    client, truth = served.client, expected(served.model)
    for _ in range(2):
        outputs = [client.generate(prompt, SamplingParams(**EXACT, **settings)) for prompt, settings in CASES]
        assert [gist(output) for output in outputs] == truth
    cached = [output.cached_tokens for output in outputs]
    assert cached == ([0, 64, 64, 32] if served.family == "sdar" else [0] * 4)
    assert bool(client.get_stats().pages_cached) == (served.family == "sdar")
    assert all_together(client) == truth
    assert truth[2][1] < 40


def test_a_block_longer_than_a_page_shares_no_page_with_a_different_block(served):
    first = random_tokens(64, seed=5)
    for prompt in (first, first[:48] + first[:16]):
        output = served.client.generate(
            prompt, SamplingParams(**EXACT, max_tokens=8, block_length=32, steps_per_block=2)
        )
        assert gist(output) == denoise(served.model, prompt, 8, 32, 2)
    assert output.cached_tokens == (32 if served.family == "sdar" else 0)


def test_seeded_requests_are_the_same_alone_and_in_a_crowd(served):
    client, prompts = served.client, [random_tokens(20 + seed, seed) for seed in range(10)]
    params = SamplingParams(
        max_tokens=90, block_length=8, steps_per_block=3, temperature=2, top_p=0.9, seed=1, ignore_eos=True
    )
    before = client.get_stats().preemptions
    crowd = client.generate_batch(prompts, params, progress=False)
    assert (client.get_stats().preemptions > before) == (served.family == "sdar")
    assert [gist(output) for output in crowd] == [gist(client.generate(prompt, params)) for prompt in prompts]
    assert gist(client.generate(prompts[0], params.model_copy(update={"seed": 2}))) != gist(crowd[0])


def test_a_stream_goes_on_after_a_worker_dies(served):
    case = (
        random_tokens(9, seed=0),
        {"max_tokens": 600, "block_length": 16, "steps_per_block": 2 if served.family == "llada" else 16},
    )
    restarts = served.client.get_stats().restarts
    assert with_a_kill(served, [case]) == all_together(served.client, [case])
    assert served.client.get_stats().restarts == restarts + 1


def test_stops_end_a_request_early_and_no_mask_is_chosen(served):
    client, (prompt, settings) = served.client, CASES[1]
    tokens, passes = expected(served.model)[1]
    stopped = client.generate(prompt, SamplingParams(**EXACT, **settings, stop_token_ids=[tokens[9]]))
    assert stopped.outputs[0].token_ids == tokens[: tokens.index(tokens[9]) + 1]
    assert stopped.outputs[0].finish_reason == "stop" and stopped.metrics.denoise_passes < passes
    text = client.generate(prompt, SamplingParams(**EXACT, **settings)).outputs[0].text
    deltas = list(client.stream(prompt, SamplingParams(**EXACT, **settings, stop=text[8:11])))
    assert join(deltas).outputs[0].text == text[: text.index(text[8:11])]

    biased = SamplingParams(max_tokens=8, min_tokens=3, temperature=0, logit_bias={MASK: 100, END_OF_TURN: 90})
    output = client.generate(prompt, biased).outputs[0]
    assert MASK not in output.token_ids
    assert (len(output.token_ids), output.finish_reason) == ((4, "stop") if served.family == "llada" else (8, "length"))


def test_chat_abort_and_timeout_work(served):
    body = {"messages": [{"role": "user", "content": "hi"}], "ignore_eos": True, "confidence_threshold": 0}
    usage = served.chat(**body, presence_penalty=0, repetition_penalty=1)[1]["usage"]
    if served.family == "llada":
        assert (usage["completion_tokens"], usage["denoise_passes"]) == (128, 4)
    else:
        assert (usage["total_tokens"], usage["denoise_passes"]) == (640, 160 - usage["prompt_tokens"] // 4)
    long = SamplingParams(max_tokens=600, ignore_eos=True)
    stream = served.client.stream("hello", long, "long")
    next(stream)
    served.client.abort("long")
    assert list(stream)[-1].outputs[0].finish_reason == "abort"
    with pytest.raises(RequestTimeout):
        served.client.generate("hello", long, timeout=0.05)


def test_what_has_no_meaning_or_cannot_fit_is_refused(served, server):
    for name, value in {
        "logprobs": 0,
        "presence_penalty": 1,
        "regex": "a",
        "max_tokens": 0,
        "thinking_budget": 5,
    }.items():
        status, body = served.complete(prompt="hello", **{name: value})
        assert status == 400 and name in body["error"]["message"] and "diffusion" in body["error"]["message"]
    tools = [{"type": "function", "function": {"name": "f"}}]
    status, body = served.chat(messages=[{"role": "user", "content": "a"}], tools=tools, tool_choice="required")
    assert status == 400 and "a forced tool_choice has no meaning" in body["error"]["message"]
    tools[0]["function"]["strict"] = True
    status, body = served.chat(messages=[{"role": "user", "content": "a"}], tools=tools)
    assert status == 400 and "a strict tool has no meaning" in body["error"]["message"]
    status, body = server.complete(prompt="hello", block_length=4)
    assert status == 400 and "block_length has no meaning for an autoregressive" in body["error"]["message"]
    too_large = {"max_tokens": 639} if served.family == "llada" else {"block_length": 641}
    with pytest.raises(InvalidRequestError, match=r"needs 641 tokens.* hold 640"):
        served.client.generate([5], SamplingParams(**too_large))


def test_sdar_split_in_two_on_the_torch_backend_with_apd_and_small_chunks(models):
    settings = {"tp": 2, "backend": "torch", "enable_apd": True, "chunked_prefill_size": 10}
    with Engine(models["sdar"], dtype="float32", **settings) as engine:
        truth = [denoise(models["sdar"], prompt, **{"confidence_threshold": 0.9} | own) for prompt, own in CASES]
        assert gist(engine.generate(CASES[1][0], SamplingParams(**EXACT, **CASES[1][1]))) == truth[1]
        assert engine.get_stats().avg_tokens_per_step == 24 / truth[1][1]
        assert all_together(engine) == truth != expected(models["sdar"])


@pytest.mark.slow
def test_llada_split_in_two_on_the_torch_backend_with_the_prefix_cache(models):
    with Engine(models["llada"], dtype="float32", tp=2, backend="torch", diffusion_cache="prefix") as engine:
        assert all_together(engine) == expected(models["llada"], prefix_cache=True) != expected(models["llada"])


def golden_cases(folder, cache):
    data, cases = json.loads((folder / "expected.json").read_text()), []
    for case in data["cases"] + data["optional_cases"]:
        given = case["params"]
        if given.get("cache") == cache and "cfg_scale" not in given:
            steps = given.get("steps", 0) * given["block_length"] // given["gen_length"] or given.get("steps_per_block")
            settings = {"max_tokens": given["gen_length"], "block_length": given["block_length"]}
            cases.append((case, settings | {"steps_per_block": steps, "confidence_threshold": given.get("threshold")}))
    return cases


@pytest.mark.slow
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(("family", "cache"), [("llada", None), ("llada", "prefix"), ("sdar", None)])
def test_the_golden_cases_of_the_published_samplers(family, cache, tp):
    folder = QWEN_TOKENIZER.with_name(f"{family}-tiny")
    if not folder.exists():
        pytest.skip("needs the golden files")
    golden = golden_cases(folder, cache)
    cases = [(case["prompt_ids"], settings) for case, settings in golden]
    truth = [(case["output_ids"], case["denoise_passes"]) for case, _ in golden]
    with Launched(folder, "--dtype", "float32", "--tp", tp, "--diffusion-cache", cache or "none") as server:
        client = server.ready().client
        assert [all_together(client, [case])[0] for case in cases] == truth == all_together(client, cases)
        for case, settings in golden:
            params = SamplingParams(temperature=0, **settings)
            output = (
                client.chat(case["messages"], params) if "messages" in case else client.generate(case["prompt"], params)
            )
            assert output.outputs[0].text == case["text"]

        with ThreadPoolExecutor() as pool:  # Many copies, so that the kill finds some at every stage.
            tokens, worker = client.get_stats().tokens_generated, server.child(f"worker-{tp - 1}")
            crowd = pool.submit(all_together, client, cases * 30)
            wait_until(lambda: client.get_stats().tokens_generated > tokens + 100)
            os.kill(worker, signal.SIGKILL)
            assert not crowd.done() and crowd.result() == truth * 30
        assert client.get_stats().restarts == 1
