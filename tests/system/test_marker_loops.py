"""The formats of gpt-oss and Gemma 4 on a server, through the official clients.

The model is random. A bias makes it think in one letter, the budget ends that, and a grammar decides what follows.
"""

import json

import ollama
import pytest

from support.agents import SCHEMA, Weather
from support.marker_formats import GEMMA, HARMONY, with_template
from support.servers import Launched
from vsgl import SamplingParams

QUESTION = [{"role": "user", "content": "What is the weather? " * 5}]
TOOL = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
THOUGHT = "a" * 40
PAGE = 16


@pytest.fixture(scope="module", params=[HARMONY, GEMMA], ids=["harmony", "gemma"])
def shared(request, tiny, tmp_path_factory):
    with Launched(with_template(tiny, tmp_path_factory.mktemp("markers"), request.param), "--threads", 1) as server:
        yield server.ready()


@pytest.fixture
def server(shared):
    yield from shared.lent()


@pytest.fixture
def steering(server):
    is_harmony = len(server.client.tokenize("<|channel|>")) == 1
    (opening,) = server.client.tokenize("<|channel|>" if is_harmony else "<|channel>")
    bias = {opening: 100, server.client.tokenize("a")[0]: 100} | dict.fromkeys(server.client.tokenize(" \n"), -50)
    return {"seed": 0, "logit_bias": bias, "thinking_budget": len(THOUGHT) + (not is_harmony)}


@pytest.fixture
def extra(steering):
    return {"model": "any", "extra_body": steering | {"enable_thinking": True}}


def test_a_loop_of_chat_completions_finds_its_thought_in_the_cache(server, extra):
    request = extra | {"tools": [TOOL], "tool_choice": TOOL}
    with server.openai() as official:
        first = official.chat.completions.create(messages=QUESTION, **request)
        message = first.choices[0].message
        (call,) = message.tool_calls
        assert (message.reasoning, first.choices[0].finish_reason) == (THOUGHT, "tool_calls") and not message.content
        assert Weather.model_validate_json(call.function.arguments)
        history = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
        usage = {"include_usage": True}
        *chunks, last = official.chat.completions.create(messages=history, stream=True, stream_options=usage, **request)
    pieces = [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert Weather.model_validate_json("".join(pieces))
    assert last.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens + len(THOUGHT) - PAGE


def test_a_loop_of_responses_finds_its_thought_in_the_cache(server, extra):
    tools = [{"type": "function", **TOOL["function"]}]
    request = extra | {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with server.openai() as official:
        with official.responses.stream(input=QUESTION, **request) as stream:
            first = stream.get_final_response()
        thought, call = first.output
        assert thought.content[0].text == THOUGHT and Weather.model_validate_json(call.arguments)
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
        second = official.responses.create(input=[*QUESTION, thought, call, result], **request)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens + len(THOUGHT) - PAGE


def test_a_loop_of_messages_finds_its_thought_in_the_cache(server, extra):
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    request = extra | {"tools": tools, "tool_choice": {"type": "tool", "name": "weather"}, "max_tokens": 300}
    with server.anthropic() as official:
        with official.messages.stream(messages=QUESTION, **request) as stream:
            first = stream.get_final_message()
        thought, call = first.content
        assert (thought.thinking, first.stop_reason) == (THOUGHT, "tool_use") and Weather.model_validate(call.input)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "rain"}
        turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        second = official.messages.create(messages=QUESTION + turns, **request)
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens + len(THOUGHT) - PAGE


def test_a_schema_follows_a_thought_in_the_python_client(server, steering):
    params = SamplingParams(json_schema=SCHEMA | {"additionalProperties": False}, **steering)
    (output,) = server.client.chat(QUESTION, params, chat_template_kwargs={"enable_thinking": True}).outputs
    assert output.reasoning == THOUGHT and Weather.model_validate_json(output.content)


def test_ollama_is_told_that_the_model_thinks_and_can_turn_that_off(server):
    with ollama.Client(f"127.0.0.1:{server.port}") as official:
        name = official.list().models[0].model
        assert "thinking" in official.show(name).capabilities
        chunks = list(
            official.chat(
                name,
                QUESTION,
                think=False,
                format=SCHEMA | {"additionalProperties": False},
                stream=True,
                options={"seed": 0},
            )
        )
    assert not any(chunk.message.thinking for chunk in chunks)
    assert Weather.model_validate(json.loads("".join(chunk.message.content for chunk in chunks)))
