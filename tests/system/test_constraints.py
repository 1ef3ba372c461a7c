import json
import os
import re
import signal

import pytest

from support.servers import wait_until
from vsgl import InvalidRequestError, SamplingParams
from vsgl.protocol.outputs import join

DIGITS = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 20, "maxItems": 20}
NUMBERED = r"(\d[a-c];){30}"


def chain(length):
    links = {str(link): {"anyOf": [{"$ref": f"#/$defs/{link + 1}"}]} for link in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize("temperature", [0, 2])
def test_output_matches_its_regex_grammar_or_schema(client, temperature):
    def texts(**constraint):
        params = SamplingParams(n=3, seed=0, temperature=temperature, top_k=20, top_p=0.9, **constraint)
        outputs = client.generate("hello", params).outputs
        assert {output.finish_reason for output in outputs} == {"stop"}
        return [output.text for output in outputs]

    assert all(re.fullmatch(r"(é|語){3}/\n[0-9]", text) for text in texts(regex="(é|語){3}/\n[0-9]"))
    assert texts(regex="", ignore_eos=True) == [""] * 3
    for grammar in ('root ::= "(" [0-9] ")" | "[" [0-9] "]"', 'start: "(" /[0-9]/ ")" | "[" /[0-9]/ "]"'):
        assert all(re.fullmatch(r"\(\d\)|\[\d]", text) for text in texts(grammar=grammar))
    for text in texts(json_schema=DIGITS) + texts(json_schema=json.dumps(DIGITS), min_tokens=500):
        assert len(json.loads(text)) == 20 and set(json.loads(text)) <= {1, 2, 3}


def test_a_model_that_loves_whitespace_still_ends(server, hf_tokenizer):
    bias = dict.fromkeys(hf_tokenizer.encode(" ") + hf_tokenizer.encode("\n"), 100)
    closing = {hf_tokenizer.encode("}")[0]: 50}
    _, body = server.complete(
        prompt="a", response_format={"type": "json_object"}, logit_bias=bias | closing, max_tokens=99
    )
    assert (json.loads(body["choices"][0]["text"]), body["choices"][0]["finish_reason"]) == ({}, "stop")
    unbounded = {"type": "array", "maxItems": 0, "x-guidance": {"whitespace_pattern": " +"}}
    _, body = server.complete(prompt="a", json_schema=unbounded, logit_bias=bias, max_tokens=99)
    assert body["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("constraint", "named"),
    [
        ({"regex": "(a"}, "regex .*unclosed group"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": "a?" * 9000}, "limit is 10,000"),
        ({"regex": r"[^\s\S]"}, "no token can follow"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"regex": "a", "grammar": 'root ::= "a"'}, "regex or grammar, not both"),
        ({"grammar": "root ::= other"}, "grammar has no rule named 'other'"),
        ({"grammar": "start: <[999999]>"}, "cannot be enforced"),
        ({"json_schema": "{"}, "json_schema"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema .*uniqueItems"),
        ({"json_schema": {"pattern": "a?" * 9000}}, "limit is 10,000"),
        ({"json_schema": {"const": float("nan")}}, "not JSON"),
        ({"json_schema": {"enum": list(range(99_000))}}, "limit is 200,000"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_constraint_is_refused(client, constraint, named):
    with pytest.raises(InvalidRequestError, match=named):
        client.generate("hello", SamplingParams(**constraint))


def test_a_very_deep_schema_ends_no_process(client):
    assert client.generate("hello", SamplingParams(json_schema=chain(4000))).outputs[0].text == "null"


@pytest.mark.parametrize("last", ['"a"', '"a" | "b" root'], ids=["terminals", "rules"])
def test_a_very_deep_grammar_ends_no_process(client, last):
    grammar = "root ::= n0\n" + "".join(f"n{link} ::= n{link + 1}\n" for link in range(9000)) + f"n9000 ::= {last}"
    assert client.generate("hello", SamplingParams(grammar=grammar, seed=0)).outputs[0].text.endswith("a")


def test_a_constraint_survives_preemption(client, cramped):
    each = [SamplingParams(regex=NUMBERED, seed=seed) for seed in range(6)]
    preemptions = cramped.get_stats().preemptions
    crowded, alone = (engine.generate_batch(["hello"] * 6, each, progress=False) for engine in (cramped, client))
    assert cramped.get_stats().preemptions > preemptions
    assert [one.outputs for one in crowded] == [one.outputs for one in alone]
    assert all(re.fullmatch(NUMBERED, one.outputs[0].text) for one in crowded)


def test_a_constraint_survives_a_dead_worker(agent):
    params, restarts = SamplingParams(regex=r"(\d[a-c];){300}", seed=0), agent.client.get_stats().restarts
    stream = agent.client.stream("hello", params)
    deltas = [next(stream) for _ in range(5)]
    os.kill(agent.child("worker-0"), signal.SIGKILL)
    wait_until(lambda: agent.client.get_stats().restarts > restarts)
    assert agent.client.get_stats().current_queue_size == 1
    assert join([*deltas, *stream]).outputs == agent.client.generate("hello", params).outputs
