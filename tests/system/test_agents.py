"""What agents and ported programs need of every API: cache hits, streams that are never silent, and their fields."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
from contextlib import contextmanager

import pytest

from support.agents import OSLO, SCHEMA, Weather, call_text, read_events, saying
from support.apps import app_for
from support.checkpoints import QWEN_TOKENIZER, THINK, copy_checkpoint
from support.servers import KEY, Launched, wait_until
from vsgl import InvalidRequestError, SamplingParams
from vsgl.api import generation
from vsgl.api.http.server import serving
from vsgl.runtime.config import EngineConfig

QUESTION = {"role": "user", "content": "hello world"}
FUNCTION = {"name": "weather", "description": "Now.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
RULES = "the quick brown fox " * 30
RESULT = "rain, " * 20
THOUGHT = "the lazy dog, " * 12 + "so"
TURN = f"<think>\n{THOUGHT}\n</think>\n\n{call_text()}"


def chat_loop(server, said):
    """Each loop yields a turn's prompt tokens and cached tokens."""
    history = [{"role": "system", "content": RULES}, QUESTION]
    while True:
        answer = server.openai(KEY).chat.completions.create(model="any", messages=history, tools=TOOLS, **said)
        yield answer.usage.prompt_tokens, answer.usage.prompt_tokens_details.cached_tokens
        message = answer.choices[0].message
        history += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": RESULT}]
        history.append({"role": "system", "content": "Mind the time."})


def responses_loop(server, said):
    history = [QUESTION]
    while True:
        tools = [{"type": "function", **FUNCTION}]
        answer = server.openai(KEY).responses.create(
            model="any", instructions=RULES, input=history, tools=tools, **said
        )
        yield answer.usage.input_tokens, answer.usage.input_tokens_details.cached_tokens
        history += [
            *answer.output,
            {"type": "function_call_output", "call_id": answer.output[-1].call_id, "output": RESULT},
        ]
        history.append({"role": "developer", "content": "Mind the time."})


def messages_loop(server, said):
    history = [QUESTION]
    settings = {
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "thinking": {"type": "adaptive"},
        "system": RULES,
    }
    while True:
        answer = server.anthropic(KEY).messages.create(
            model="any", max_tokens=999, messages=history, **settings, **said
        )
        yield answer.usage.input_tokens + answer.usage.cache_read_input_tokens, answer.usage.cache_read_input_tokens
        result = {"type": "tool_result", "tool_use_id": answer.content[-1].id, "content": RESULT}
        history += [{"role": "assistant", "content": answer.content}, {"role": "user", "content": [result]}]
        history.append({"role": "system", "content": "Mind the time."})


LOOPS = [chat_loop, responses_loop, messages_loop]


def assert_each_turn_is_a_cache_hit(server, loop, said):
    turns = loop(server, said)
    before, _ = next(turns)
    for _ in range(4):
        tokens, cached = next(turns)
        assert cached > before - 16 and tokens - before > len(server.client.tokenize(TURN + RESULT))
        before = tokens


@pytest.mark.parametrize("loop", LOOPS)
def test_a_tool_loop_computes_only_its_new_tokens(agent, loop):
    assert_each_turn_is_a_cache_hit(agent, loop, saying(TURN))


@pytest.mark.slow
@pytest.mark.skipif(not QWEN_TOKENIZER.exists(), reason="needs Qwen3's tokenizer")
def test_a_tool_loop_computes_only_its_new_tokens_with_qwen3s_template(tiny_agent, tmp_path):
    shutil.copytree(QWEN_TOKENIZER, copy_checkpoint(tiny_agent, tmp_path), dirs_exist_ok=True)
    with Launched(tmp_path) as server:
        (think_id,) = server.ready().client.tokenize("<think>")
        for loop in LOOPS:
            server.client.flush_cache()
            assert_each_turn_is_a_cache_hit(server, loop, saying(TURN, think_id))


@contextmanager
def paused_worker(server):
    pid = server.child("worker")
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.fixture
def impatient(server, monkeypatch):
    """The same engine behind an HTTP server whose waits are far shorter than a worker may be stopped for."""
    monkeypatch.setattr(generation, "STATUS_SECONDS", 0.05)
    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0.02)
    app = app_for(server.client)
    with socket.create_server(("127.0.0.1", 0)) as listener, serving(listener, app, EngineConfig()):
        monkeypatch.setattr(server, "port", listener.getsockname()[1])
        yield server


def test_the_agent_apis_open_at_once_and_keep_their_streams_alive(impatient):
    request = {"input": "hello", "messages": [QUESTION], "stream": True, "max_tokens": 2}
    with paused_worker(impatient):
        connections = [impatient.send("POST", route, request) for route in ("/v1/responses", "/v1/messages")]
        responses, messages = (read_events(connection.getresponse()) for connection in connections)
        assert [next(responses)[0] for _ in range(3)] == ["response.created", *["response.in_progress"] * 2]
        assert [next(messages)[0] for _ in range(2)] == ["message_start", "ping"]
    assert list(responses)[-1][0] == "response.incomplete" and list(messages)[-1][0] == "message_stop"


def test_an_empty_delta_keeps_a_messages_stream_alive_while_a_call_is_written(impatient):
    regex = re.escape(call_text(arguments='{"a": "ENDLESS"}')).replace("ENDLESS", "a{90000}")
    request = {"messages": [QUESTION], "tools": [{"name": "weather"}], "stream": True, "regex": regex}
    connection = impatient.send("POST", "/v1/messages", request)
    deltas = (event["delta"] for name, event in read_events(connection.getresponse()) if name == "content_block_delta")
    assert [next(deltas), next(deltas)] == [{"type": "input_json_delta", "partial_json": ""}] * 2
    connection.close()


def test_a_completions_stream_opens_once_it_has_waited_long(impatient):
    request = {"prompt": "hello", "max_tokens": 5, "temperature": 0}
    expected = impatient.complete(**request)[1]["choices"][0]["text"]
    with paused_worker(impatient):
        events = read_events(impatient.send("POST", "/v1/completions", request | {"stream": True}).getresponse())
        assert [next(events)[0] for _ in range(3)] == [": keep-alive"] * 3
    assert "".join(chunk["choices"][0]["text"] for _, chunk in events if chunk) == expected


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_json": SCHEMA}, r'(?s)\{\s*"city".*'),
        ({"guided_json": json.dumps(SCHEMA)}, r'(?s)\{\s*"city".*'),
        ({"structured_outputs": {"json": SCHEMA}}, r'(?s)\{\s*"city".*'),
        ({"structured_outputs": {"json_object": True}, "max_tokens": 2}, r"(?s)\{.*"),
        ({"guided_regex": "[0-9]{3}", "grammar": ""}, "[0-9]{3}"),
        ({"structured_outputs": {"regex": "[0-9]{3}"}}, "[0-9]{3}"),
        ({"guided_choice": ['a "b" (c)', "東京\n"]}, r'a "b" \(c\)|東京\n'),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_choice": [f"label {number}" for number in range(3000)]}, "label [0-9]+"),
        ({"guided_choice": ["", "a\x7f"]}, "|a\x7f"),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, r'(?s)\{\s*"city".*'),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, r'(?s)\{\s*"city".*'),
        ({"grammar": 'root ::= "x" [0-9]'}, "x[0-9]"),
        ({"ebnf": 'root ::= "x" [0-9]'}, "x[0-9]"),
        ({"guided_grammar": 'start: "x" /[0-9]/'}, "x[0-9]"),
        ({"structured_outputs": {"grammar": 'root ::= "x" [0-9]'}}, "x[0-9]"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_other_engines_constraints_are_enforced(server, fields, pattern):
    request = {"max_tokens": 99, "seed": 0} | fields
    assert re.fullmatch(pattern, server.complete(prompt="hello", **request)[1]["choices"][0]["text"])
    assert re.fullmatch(pattern, server.chat(messages=[QUESTION], **request)[1]["choices"][0]["message"]["content"])


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"enable_thinking": False}, False),
        ({"think": False}, False),
        ({"think": "high"}, True),
        ({"thinking": {"type": "disabled"}}, False),
        ({"thinking": True}, True),
        ({"reasoning": {"enabled": False}}, False),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "high"}, True),
        ({"reasoning": {"effort": "minimal"}}, False),
        ({"reasoning": True, "enable_thinking": True}, True),
        ({"reasoning_effort": "high", "enable_thinking": False}, False),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_thinking_has_a_switch_and_an_effort(agent, fields, thinks):
    tokens = agent.call("POST", "/tokenize", {"messages": [QUESTION], **fields})[1]["tokens"]
    assert (THINK not in tokens) == thinks
    request = {"messages": [QUESTION], "input": [QUESTION], "max_tokens": 1, **fields}
    for route in ("/v1/responses", "/v1/messages"):
        usage = agent.call("POST", route, request)[1]["usage"]
        assert usage["input_tokens"] + usage.get("cache_read_input_tokens", 0) == len(tokens)


@pytest.mark.parametrize("length", [5000, 100_000, 200_000])
def test_an_overlong_prompt_has_the_words_that_clients_look_for(agent, length):
    error = agent.chat(messages=[{"role": "user", "content": "~" * length}])[1]["error"]
    assert "prompt is too long" in error["message"] and "context_length_exceeded" in error["message"]
    assert error["code"] == 400


def test_the_list_of_models_has_the_context_length(server):
    (card,) = server.get("/v1/models")[1]["data"]
    assert card["max_model_len"] == card["context_length"] == 100_000


def test_the_log_has_a_line_for_each_request(server):
    logged = len(server.log)
    server.complete(prompt="~" * 41, max_tokens=7, ignore_eos=True)
    server.complete(prompt="")
    server.complete(prompt="my secret", temperature="my secret")
    wait_until(lambda: server.log[logged:].count("\n") >= 3)
    finished, *failed = server.log[logged:].splitlines()
    times = r"queued [\d.]+ s, first token at [\d.]+ s, [\d.]+ s in all"
    assert re.search(rf"request finished \(length\): 41 prompt tokens \(0 cached\), 7 generated, {times}$", finished)
    assert ["request failed (400 InvalidRequestError)" in line for line in failed] == [True, True]
    assert "secret" not in server.log


def test_python_has_tools_and_a_parsed_output(agent):
    client = agent.client
    params = SamplingParams(**saying(f"<think>\nhm\n</think>\n\nWait.\n{call_text()}")["extra_body"])

    async def ask():
        deltas = [delta.outputs[0] async for delta in client.chat_async([QUESTION], params, tools=TOOLS, stream=True)]
        assert "".join(call["function"]["arguments"] for delta in deltas for call in delta.tool_calls) == OSLO
        return await client.chat_async([QUESTION], params, tools=TOOLS)

    batch = client.chat_batch([[QUESTION]] * 2, params, tools=TOOLS, progress=False)
    for result in [client.chat([QUESTION], params, tools=TOOLS), asyncio.run(ask()), *batch]:
        (output,) = result.outputs
        assert (output.reasoning, output.content) == ("hm", "Wait.") and output.text.endswith(call_text())
        assert [call["function"] for call in output.tool_calls] == [{"name": "weather", "arguments": OSLO}]
    assert client.tokenize([QUESTION], tools=TOOLS) == result.prompt_token_ids
    assert client.detokenize(client.tokenize(result.prompt)) == result.prompt
    forced = client.chat([QUESTION], SamplingParams(logit_bias={THINK: -100}), tools=TOOLS, tool_choice=TOOLS[0])
    assert Weather.model_validate_json(forced.outputs[0].tool_calls[0]["function"]["arguments"])
    with pytest.raises(InvalidRequestError, match="messages"):
        client.chat_batch([QUESTION], progress=False)
