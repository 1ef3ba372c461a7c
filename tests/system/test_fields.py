"""A field that changes the answer on another server is honoured or refused, and the server has defaults of its own."""

import json
import re

import pytest

from support.agents import SCHEMA
from support.checkpoints import END_THINK, THINK
from support.servers import Launched
from vsgl import SamplingParams

QUESTION = {"role": "user", "content": "hello world " * 20}
ROUTES = {
    "/v1/completions": {"prompt": QUESTION["content"]},
    "/v1/chat/completions": {"messages": [QUESTION]},
    "/v1/responses": {"input": [QUESTION]},
    "/v1/messages": {"messages": [QUESTION]},
}
SHORT = {"max_tokens": 8, "seed": 0, "ignore_eos": True}


def ask(server, route, **fields):
    return server.call("POST", route, ROUTES[route] | fields)


def tokens(server, **fields):
    status, body = ask(server, "/v1/chat/completions", **fields)
    assert status == 200, body
    return [choice["token_ids"] for choice in body["choices"]]


def counts(body):
    """An answer's cached tokens and output tokens, on any route."""
    usage = body["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = details["cached_tokens"] if details else usage["cache_read_input_tokens"]
    return cached, usage.get("completion_tokens", usage.get("output_tokens"))


@pytest.mark.parametrize("route", ROUTES)
def test_a_field_that_cannot_be_honoured_is_a_400_that_names_it(server, route):
    refused = {"lora_path": "a", "allowed_token_ids": [5], "bad_words": ["a"], "prefill": "a", "documents": [{"a": 1}]}
    refused |= {"truncate_prompt_tokens": 5, "best_of": 3, "mirostat": 2, "n_probs": 1, "skip_special_tokens": False}
    refused |= {"samplers": ["temperature", "top_k"], "raw": True}
    cases = [(name, {name: value}) for name, value in refused.items()]
    cases += [("options.typical_p", {"options": {"typical_p": 0.5}})]
    cases += [("structured_outputs.structural_tag", {"structured_outputs": {"structural_tag": "{}"}})]
    for name, fields in cases:
        status, body = ask(server, route, **fields)
        assert status == 400 and body["error"]["message"].startswith(f"{name} is "), name


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/completions", {"tools": [{"type": "function", "function": {"name": "f"}}]}),
        ("/v1/completions", {"add_special_tokens": False}),
        ("/v1/chat/completions", {"echo": True}),
        ("/v1/chat/completions", {"prompt_logprobs": 0}),
        ("/v1/chat/completions", {"system": "Be brief."}),
        ("/v1/responses", {"n": 2}),
        ("/v1/responses", {"top_logprobs": 2}),
        ("/v1/responses", {"include": ["message.output_text.logprobs"]}),
        ("/v1/messages", {"logprobs": True}),
    ],
    ids=str,
)
def test_a_field_of_another_route_is_refused_too(server, route, fields):
    status, body = ask(server, route, **fields)
    assert status == 400 and next(iter(fields)) in body["error"]["message"]


@pytest.mark.parametrize("route", ROUTES)
def test_neutral_values_and_fields_that_change_nothing_pass(server, route):
    neutral = {"lora": [], "suffix": "", "best_of": 1, "n": 1, "typical_p": 1.0, "mirostat": 0, "bad_words": None}
    neutral |= {"repeat_penalty": 1, "repeat_last_n": 64, "n_predict": -1, "echo": False, "logprobs": None}
    neutral |= {"samplers": "dry;top_k;typ_p;top_p;min_p;xtc;temperature", "dry_base": 1.75, "tools": [], "format": ""}
    neutral |= {"logit_bias": [], "json_schema": "", "response_format": {}, "truncation": "auto"}
    harmless = {"user": "a", "store": True, "cache_prompt": True, "options": {"num_ctx": 9}, "new_this_year": 1}
    status, body = ask(server, route, **SHORT, **neutral, **harmless)
    assert status == 200 and counts(body)[1] == 8


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"max_tokens": 3}, {"max_tokens": None, "n_predict": 3}),
        ({"max_tokens": 3}, {"max_tokens": -1, "options": {"num_predict": 3}}),
        ({"repetition_penalty": 9}, {"repeat_penalty": 9, "repetition_penalty": 1, "repeat_last_n": -1}),
        ({"repetition_penalty": 9}, {"repeat_penalty": 9, "repetition_penalty": 9}),
        ({"temperature": 0}, {"options": {"temperature": 0}}),
        ({"regex": "[0-9]+"}, {"options": {"regex": "[0-9]+"}}),
        ({"seed": 5}, {"seed": None, "sampling_seed": 5}),
        ({"n": 2}, {"n_cmpl": 2, "best_of": 2}),
        ({"json_schema": SCHEMA}, {"format": SCHEMA}),
        ({"response_format": {"type": "json_object"}}, {"format": "json"}),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_setting_is_honoured_under_other_engines_names(server, ours, theirs):
    assert tokens(server, **SHORT | theirs) == tokens(server, **SHORT | ours) != tokens(server, **SHORT)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/completions", {"max_tokens": 2, "n_predict": 3}),
        ("/v1/chat/completions", {"guided_json": SCHEMA, "response_format": {"type": "json_object"}}),
        ("/v1/chat/completions", {"guided_choice": ["a"], "grammar": 'root ::= "b"'}),
        ("/v1/completions", {"regex": "a", "guided_regex": "b"}),
        ("/v1/responses", {"text": {"format": {"type": "json_object"}}, "guided_json": SCHEMA}),
        ("/v1/messages", {"output_format": {"schema": SCHEMA}, "regex": "a"}),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_two_fields_for_one_thing_are_a_400_that_names_both(server, route, fields):
    status, body = ask(server, route, **fields)
    assert status == 400 and all(name in body["error"]["message"] for name in fields)


def test_the_same_constraint_may_come_twice(server):
    assert tokens(server, regex="abc", guided_regex="abc", seed=0) == tokens(server, regex="abc", seed=0)


def test_a_seed_of_minus_one_is_random_and_max_tokens_of_minus_one_is_no_limit(server, client):
    assert tokens(server, **SHORT | {"seed": -1}) != tokens(server, **SHORT | {"seed": -1})
    assert tokens(server, **SHORT | {"seed": -2}) == tokens(server, **SHORT | {"seed": -2})
    assert SamplingParams(seed=-1).seed is None
    for route in ROUTES:
        assert counts(ask(server, route, max_tokens=-1, regex="~{40}")[1])[1] == 41


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(server):
    properties = {
        "tags": {"type": "array", "uniqueItems": True, "items": {"type": "boolean"}, "maxItems": 2},
        "path": {"type": "string", "format": "path", "pattern": "^(?!x)", "maxLength": 2},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    schema["propertyNames"] = {"maxLength": 9}
    for strict in (False, True):
        inner = {"name": "a", "schema": schema, "strict": strict}
        chat = ask(
            server, "/v1/chat/completions", response_format={"type": "json_schema", "json_schema": inner}, seed=0
        )
        responses = ask(server, "/v1/responses", text={"format": {"type": "json_schema", **inner}}, seed=0)
        assert chat[0] == responses[0] == (400 if strict else 200)
        if not strict:
            for text in (chat[1]["choices"][0]["message"]["content"], responses[1]["output"][0]["content"][0]["text"]):
                answer = json.loads(text)
                assert list(answer) == ["tags", "path"] and len(answer["path"]) <= 2


@pytest.mark.parametrize("route", ROUTES)
def test_requests_with_different_salts_share_nothing(server, route):
    cached = [counts(ask(server, route, max_tokens=1, cache_salt=salt)[1])[0] for salt in ("a", "b", None, "a", None)]
    assert cached[:3] == [0, 0, 0] and cached[3] == cached[4] > 0


def test_a_salt_changes_no_token_and_is_a_sampling_parameter_too(client):
    first, second, again = (client.generate("hello " * 40, SamplingParams(**SHORT, cache_salt=salt)) for salt in "aba")
    assert first.outputs == second.outputs and second.cached_tokens == 0 < again.cached_tokens


def test_verbosity_is_an_instruction(server):
    plain = server.call("POST", "/tokenize", {"messages": [QUESTION]})[1]["tokens"]
    brief = server.call("POST", "/tokenize", {"messages": [QUESTION], "verbosity": "low"})[1]["tokens"]
    assert re.match(r"<\|im_start\|>system\n.*brief", server.client.detokenize(brief)) and brief[-len(plain) :] == plain
    usage = ask(server, "/v1/responses", text={"verbosity": "low"}, max_tokens=1)[1]["usage"]
    assert usage["input_tokens"] == len(brief)


def test_the_servers_defaults_fill_in_what_a_request_leaves_out(tiny_agent, agent):
    defaults = {"temperature": 0.3, "presence_penalty": 2, "max_tokens": 30}
    flags = ["--sampling-defaults", json.dumps(defaults), "--chat-template-kwargs", '{"enable_thinking": false}']
    seeded = {"seed": 0, "ignore_eos": True, "logit_bias": {40: 4}}
    with Launched(tiny_agent, "--threads", 1, *flags, "--thinking-budget", 4) as server:
        server.ready()
        assert tokens(server, **seeded) == tokens(agent, **seeded, **defaults, enable_thinking=False)
        own = seeded | {"temperature": 1, "presence_penalty": 0, "max_tokens": 9, "enable_thinking": True}
        assert tokens(server, **own) == tokens(agent, **own)
        python = server.client.chat([QUESTION], SamplingParams(**seeded))
        assert [python.outputs[0].token_ids] == tokens(server, **seeded)
        assert [counts(ask(server, route, **seeded)[1])[1] for route in ROUTES] == [30] * 4
        adaptive = {"messages": [QUESTION], "thinking": {"type": "adaptive"}}
        counted = server.call("POST", "/v1/messages/count_tokens", adaptive)[1]["input_tokens"]
        assert counted == len(python.prompt_token_ids)

        thinks = {"enable_thinking": True, "logit_bias": {THINK: 100}}
        assert tokens(server, **thinks)[0].index(END_THINK) == 5
        assert tokens(server, **thinks, thinking_budget=6)[0].index(END_THINK) == 7
        assert END_THINK not in tokens(server, **thinks, thinking_budget=-1)[0]
