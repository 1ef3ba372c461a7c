"""`suffix` and `/infill` on a real server. A `regex` makes the random model write what a test needs."""

import re

import openai
import pytest

from support.agents import read_events
from support.checkpoints import INFILL_TOKENS, THINK, make_agent_tokenizer
from support.servers import KEY
from vsgl.api.completions.infill import InfillAnswer
from vsgl.protocol.errors import GenerationError

PREFIX, LINE, SUFFIX = "def hello(world):\n", "    the fox = ", "\n    return the dog\n"
GAP = {"input_prefix": PREFIX, "prompt": LINE, "input_suffix": SUFFIX}
PROMPT = f"<|fim_prefix|>{PREFIX}{LINE}<|fim_suffix|>{SUFFIX}<|fim_middle|>"
EXTRA = [{"text": "the quick brown fox\n" * 20, "time": [1, 2], "filename": "fox.py"}]
REPOSITORY = f"<|repo_name|>myproject\n<|file_sep|>fox.py\n{EXTRA[0]['text']}<|file_sep|>filename\n"
TIMINGS = [f"timings/{phase}_{name}" for phase in ("prompt", "predicted") for name in ("n", "ms", "per_second")]
# These are the settings of llama.vim's two requests: one reads new files into the cache, and one asks for a suggestion.
VIM = {"id_slot": 0, "input_extra": EXTRA, "stream": False, "cache_prompt": True, "model": ""}
VIM_WARMS = VIM | {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "temperature": 0.0}
VIM_WARMS |= {"samplers": [], "t_max_prompt_ms": 1, "t_max_predict_ms": 1, "response_fields": [""]}
VIM_ASKS = VIM | GAP | {"n_predict": 8, "stop": [], "n_indent": 0, "top_k": 40, "top_p": 0.9, "t_max_prompt_ms": 500}
VIM_ASKS |= {"samplers": ["top_k", "top_p", "infill"], "t_max_predict_ms": 250_000}
VIM_ASKS |= {"response_fields": ["content", *TIMINGS, "truncated", "tokens_cached"]}


@pytest.fixture(scope="module")
def tokenizer():
    return make_agent_tokenizer()


def infill(server, **fields):
    status, body = server.call("POST", "/infill", GAP | fields)
    assert status == 200, body
    return body


def writing(text):
    return {"regex": re.escape(text), "logit_bias": {THINK: -100}, "seed": 0}


def test_a_suffix_gives_the_answer_to_the_prompt_that_transformers_tokenizes(agent, tokenizer):
    settings = {
        "model": "agent",
        "max_tokens": 8,
        "seed": 1,
        "logprobs": 0,
        "n": 2,
        "extra_body": {"prompt_logprobs": 0},
    }
    create = agent.openai(KEY).completions.create
    ids = tokenizer.encode(PROMPT)
    expected = create(prompt=ids, **settings).choices
    answer = create(prompt=["other", PREFIX + LINE], suffix=SUFFIX, **settings)
    for ours, plain in zip(answer.choices[2:], expected, strict=True):
        assert ours.token_ids == plain.token_ids and ours.text == plain.text != ""
        assert [entry["token_id"] for entry in ours.prompt_logprobs] == ids
        assert ours.logprobs.text_offset[0] == len(PREFIX + LINE)
    streamed = create(model="agent", prompt=PREFIX + LINE, suffix=SUFFIX, max_tokens=8, seed=1, stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) == expected[0].text
    assert create(model="agent", prompt="hello", suffix="").usage.prompt_tokens == len(tokenizer.encode("hello"))


@pytest.mark.parametrize("stop", ["<|endoftext|>", *INFILL_TOKENS[3:]])
def test_the_models_own_stops_end_the_answer_and_never_show(agent, tokenizer, stop):
    token = tokenizer.convert_tokens_to_ids(stop)
    settings = {"logit_bias": {token: 100}, "n_predict": 3, "return_tokens": True}
    body = infill(agent, **settings)
    assert (body["content"], body["tokens"], body["stop_type"]) == ("", [token], "eos")
    body = infill(agent, **settings, ignore_eos=True)
    assert (body["content"], body["tokens"], body["stop_type"]) == ("", [token] * 3, "limit")


def test_llama_vims_requests_warm_the_cache_and_get_the_greedy_answer(agent, tokenizer):
    assert agent.call("POST", "/infill", VIM_WARMS) == (200, {})
    raw = agent.send("POST", "/infill", VIM_ASKS).getresponse().read().decode()
    assert re.search(r'"content"\s*:"', raw)  # The plugin drops any other answer.
    agent.client.flush_cache()
    infill(agent, **VIM_WARMS)
    body = infill(agent, **VIM_ASKS)
    ids = tokenizer.encode(REPOSITORY + PROMPT)
    (greedy,) = agent.complete(prompt=ids, max_tokens=8, temperature=0)[1]["choices"]
    assert list(body) == VIM_ASKS["response_fields"] and body["content"] == greedy["text"] != ""
    assert body["timings/prompt_n"] == len(ids) - len(tokenizer.encode(f"{REPOSITORY}<|fim_prefix|>")) // 16 * 16
    assert (body["timings/predicted_n"], body["tokens_cached"], body["truncated"]) == (8, len(ids) + 8, False)
    assert all(body[name] > 0 for name in TIMINGS)


def test_beside_the_infill_sampler_a_penalty_applies_only_if_it_is_listed(agent):
    def tokens(samplers, penalty):
        bias = {"logit_bias": {50: 20}, "return_tokens": True}
        return infill(agent, n_predict=4, samplers=samplers, repeat_penalty=penalty, **bias)["tokens"]

    assert tokens(["infill"], 100) == [50] * 4 != tokens(["penalties", "infill"], 100)


@pytest.mark.parametrize(
    ("fields", "content", "stop_type", "word"),
    [
        ({}, "a\n    b\n  c;d", "eos", ""),
        ({"n_indent": 2, "t_max_predict_ms": -1}, "a\n    b\n  c;d", "eos", ""),
        ({"n_indent": 4}, "a\n    b\n  ", "limit", ""),
        ({"t_max_predict_ms": 1e-6}, "a\n", "limit", ""),
        ({"stop": [";"]}, "a\n    b\n  c", "word", ";"),
    ],
    ids=str,
)
def test_a_suggestion_ends_the_same_way_whole_and_streamed(agent, fields, content, stop_type, word):
    fields = GAP | fields | writing("a\n    b\n  c;d")
    whole = infill(agent, **fields)
    *pieces, last = (
        data for _, data in read_events(agent.send("POST", "/infill", fields | {"stream": True}).getresponse()) if data
    )
    assert whole["content"] == "".join(piece["content"] for piece in pieces) == content
    assert not any(piece["stop"] for piece in pieces) and (last["stop"], last["content"]) == (True, "")
    for body in (whole, last):
        assert (body["stop_type"], body["stopping_word"], body["has_new_line"]) == (stop_type, word, True)
        assert body["tokens_predicted"] == pieces[-1]["tokens_predicted"] and body["prompt"] == PROMPT


def test_infill_cuts_what_does_not_fit_and_says_so(agent):
    body = infill(agent, input_extra=[{"text": "1" * 6000}], n_predict=0)
    assert body["truncated"] and body["prompt"] == PROMPT and body["timings"]["predicted_n"] == 0


def test_a_silent_stream_has_comments_and_one_that_fails_ends_with_the_error():
    answer = InfillAnswer(GAP | {"stream": True}, "agent", 8)
    stream = answer.keep_alive() + answer.ending(GenerationError("the engine crashed"))
    (_, nothing), (_, last) = read_events(stream.encode().splitlines())
    assert nothing is None and (last["error"]["code"], last["error"]["message"]) == (500, "the engine crashed")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input_suffix": None}, "input_suffix"),
        ({"prompt": [5]}, "prompt"),
        ({"input_extra": [{"filename": "a"}]}, "text"),
        ({"n_indent": -1}, "n_indent"),
        ({"n_cmpl": 2}, "n is 2"),
        ({"n_probs": 2}, "n_probs"),
        ({"samplers": ["temperature"]}, "samplers"),
        ({"lora": [{"id": 0, "scale": 0.5}]}, "lora"),
    ],
    ids=str,
)
def test_a_bad_field_of_infill_is_named(agent, fields, named):
    status, body = agent.call("POST", "/infill", GAP | fields)
    assert status == 400 and named in body["error"]["message"]


def test_a_suffix_that_cannot_be_honoured_says_why(agent, server):
    for where, fields, reason in [
        (server, {}, "no fill-in-the-middle tokens"),
        (agent, {"echo": True}, "echo or suffix"),
        (agent, {"prompt": [5]}, "token ids"),
        (agent, {"suffix": "1" * 6000}, "prompt is too long"),
    ]:
        with pytest.raises(openai.BadRequestError, match=reason):
            where.openai(KEY).completions.create(**{"model": "agent", "prompt": "a", "suffix": "b"} | fields)
    status, body = server.call("POST", "/infill", GAP)
    assert status == 400 and "no fill-in-the-middle tokens" in body["error"]["message"]
