"""Chat, thinking and tools through the official client. A `regex` makes the random model say what a test needs."""

import json
import re
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from support.chat_templates import XML
from support.checkpoints import CALL, END_THINK, IM_END, THINK, make_agent_tokenizer
from support.servers import KEY, Launched, wait_until
from vsgl import SamplingParams

ASK = {"model": "any", "messages": [{"role": "user", "content": "hello world"}], "seed": 0}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


class Weather(BaseModel):
    city: Literal["Oslo", "東京"]
    metric: bool


TOOLS = [
    openai.pydantic_function_tool(Weather),
    {"type": "function", "function": {"name": "now", "parameters": {"properties": {}}}},
]
UNENFORCEABLE = {"function": {"name": "f", "parameters": {"properties": {"a": {"not": {}}}}, "strict": True}}


@pytest.fixture
def chat(agent):
    with agent.openai(KEY) as official:
        yield official.chat.completions


def saying(text, **more):
    return {"logit_bias": {THINK: -100}, "extra_body": {"regex": re.escape(text), **more}}


def whole_and_streamed(chat, **request):
    """The first choice, which must be the same both ways."""

    def gist(choice):
        message = choice.message.model_dump()
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
        assert message.get("reasoning") == message.get("reasoning_content")
        return message.get("reasoning"), message["content"] or "", calls, choice.finish_reason

    whole = chat.create(**ASK | request).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat.create(**ASK | request, stream=True):
        state.handle_chunk(chunk)
    assert gist(state.current_completion_snapshot.choices[0]) == gist(whole)
    return gist(whole)


def test_a_chat_is_the_python_clients_with_openai_shapes(chat, agent):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "the quick brown fox " * 9}]},
        *ASK["messages"],
    ]
    params = SamplingParams(max_tokens=9, n=2, seed=0, logprobs=2, logit_bias={THINK: -100}, ignore_eos=True)
    expected = agent.client.chat(messages, params)
    request = ASK | {"messages": messages, "n": 2, "max_completion_tokens": 9, "max_tokens": 1}
    request |= {"logprobs": True, "top_logprobs": 2, "logit_bias": {THINK: -100}, "extra_body": {"ignore_eos": True}}
    response = chat.create(**request)
    assert response.object == "chat.completion" and "the quick brown fox" in expected.prompt
    for choice, output in zip(response.choices, expected.outputs, strict=True):
        assert (choice.message.role, choice.message.content, choice.finish_reason) == (
            "assistant",
            output.text,
            "length",
        )
        entries = choice.logprobs.content
        assert [entry.logprob for entry in entries] == [entry.logprob for entry in output.logprobs]
        assert [len(entry.top_logprobs) for entry in entries] == [2] * 9
    prompt_tokens = len(expected.prompt_token_ids)
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (prompt_tokens, 18)
    assert response.usage.prompt_tokens_details.cached_tokens == (prompt_tokens - 1) // 16 * 16

    chunks = list(chat.create(**request, stream=True, stream_options={"include_usage": True}))
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"} and chunks.pop().usage == response.usage
    for choice in response.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert pieces[0].delta.role == "assistant" and pieces[-1].finish_reason == "length"
        assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content
        assert [entry for piece in pieces[1:] for entry in piece.logprobs.content] == choice.logprobs.content
    with chat.stream(**ASK, **saying("abc"), n=2, logprobs=True) as stream:
        assert [len(choice.logprobs.content) for choice in stream.get_final_completion().choices] == [4, 4]


def test_the_bytes_of_tokens_join_to_the_text(chat):
    entries = chat.create(**ASK, **saying("a語🫠"), logprobs=True).choices[0].logprobs.content
    assert bytes(byte for entry in entries[:-1] for byte in entry.bytes).decode() == "a語🫠"
    assert entries[1].token == "bytes:\\xe8"


def test_with_no_limit_a_chat_runs_to_the_end_of_the_context(chat):
    long = {"messages": [{"role": "user", "content": "~" * 4950}], "extra_body": {"ignore_eos": True}}
    response = chat.create(**ASK | long)
    assert (response.usage.total_tokens, response.choices[0].finish_reason) == (5000, "length")


def test_thinking_is_split_from_the_answer(chat):
    thinks = saying("<think>\nhm\n</think>\n\nyes")
    assert whole_and_streamed(chat, **thinks) == ("hm", "yes", [], "stop")
    assert whole_and_streamed(chat, **saying("yes", **NO_THINKING)) == (None, "yes", [], "stop")
    opened = {
        "logit_bias": {70: 100},
        "max_tokens": 3,
        "extra_body": {"chat_template_kwargs": {"opening": "<think>\n"}},
    }
    letter = make_agent_tokenizer().decode([70])
    assert whole_and_streamed(chat, **opened) == (letter * 3, "", [], "length")


@pytest.mark.parametrize("kwargs", [{}, {"opening": "<think>\n"}], ids=["the model opens", "the prompt opens"])
def test_the_constraint_starts_after_the_thought(chat, kwargs):
    eager = {"logit_bias": {THINK: 100, END_THINK: 3, IM_END: 100}, "extra_body": {"chat_template_kwargs": kwargs}}
    message = chat.parse(**ASK, **eager, response_format=Weather).choices[0].message
    assert message.reasoning_content and isinstance(message.parsed, Weather)
    with chat.stream(**ASK, **eager, response_format=Weather) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == message.parsed


def test_calls_are_found_whole_and_streamed(chat):
    calls = [("Weather", '{"city": "東京",  "metric": true}'), ("now", "{}")]
    text = "Wait.\n" + f'<tool_call>\n{{"name": "Weather", "arguments": {calls[0][1]}}}\n</tool_call>\n'
    text += '<tool_call>\n{"name": "now"}\n</tool_call>'
    request = saying(text) | {"tools": TOOLS}
    assert whole_and_streamed(chat, **request) == (None, "Wait.", calls, "tool_calls")
    assert whole_and_streamed(chat, **request, parallel_tool_calls=False) == (None, "Wait.", calls[:1], "tool_calls")
    assert whole_and_streamed(chat, **request, tool_choice="none") == (None, text, [], "stop")
    assert whole_and_streamed(chat, **request, stop=" true")[2:] == ([("Weather", calls[0][1][:-6])], "stop")


def test_a_tool_round_trip_reaches_the_model_and_hits_the_cache(chat, agent):
    named = {"tools": TOOLS[:1], "tool_choice": {"type": "function", "function": {"name": "Weather"}}}
    first = chat.parse(**ASK, **named, logit_bias={THINK: -100})
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert (
        message.content is None and call.id.startswith("call_") and isinstance(call.function.parsed_arguments, Weather)
    )
    messages = [*ASK["messages"], message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    second = chat.create(**ASK | {"messages": messages}, tools=TOOLS[:1], **saying("It rains."))
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("It rains.", "stop")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens // 16 * 16
    messages[1] = message.model_dump(warnings=False)
    tokens = agent.call("POST", "/tokenize", {"messages": messages, "tools": TOOLS[:1]})[1]["tokens"]
    prompt = agent.call("POST", "/detokenize", {"tokens": tokens})[1]["prompt"]
    assert len(tokens) == second.usage.prompt_tokens and call.function.arguments in prompt and "tool\nrain" in prompt


@pytest.mark.parametrize("parallel", [True, False])
def test_required_makes_valid_calls(chat, parallel):
    request = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": parallel, "extra_body": NO_THINKING}
    choices = chat.create(**ASK, **request, n=8, temperature=9).choices
    calls = [call.function for choice in choices for call in choice.message.tool_calls]
    assert {choice.finish_reason for choice in choices} == {"tool_calls"} and (len(calls) > 8) == parallel
    assert {call.name for call in calls} == {"Weather", "now"}
    for call in calls:
        assert json.loads(call.arguments) == {} if call.name == "now" else Weather.model_validate_json(call.arguments)


def test_a_strict_tool_keeps_to_its_schema_once_the_model_has_chosen_to_call_it(chat):
    eager = {"logit_bias": {CALL: 100}, "max_tokens": 200, "extra_body": NO_THINKING}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}}
    first = chat.create(**ASK, **eager, tools=TOOLS, tool_choice=choice).choices[0].message.tool_calls[0]
    assert Weather.model_validate_json(first.function.arguments)
    shy = eager | {"logit_bias": {CALL: -100}, "max_tokens": 9}
    assert chat.create(**ASK, **shy, tools=TOOLS).choices[0].message.content


def test_with_tool_choice_none_a_model_that_wants_to_call_answers_in_words(chat):
    eager = {"logit_bias": {CALL: 100}, "max_tokens": 9, "extra_body": NO_THINKING, "tools": TOOLS[1:]}
    assert "<tool_call>" in chat.create(**ASK, **eager).choices[0].message.content
    message = chat.create(**ASK, **eager, tool_choice="none").choices[0].message
    assert message.content and "<tool_call>" not in message.content and not message.tool_calls


def test_a_response_format_leaves_room_for_a_call(chat):
    request = ASK | {"tools": TOOLS[:1], "response_format": Weather, "extra_body": NO_THINKING}
    assert chat.parse(**request, logit_bias={CALL: 100, IM_END: 100}).choices[0].message.tool_calls
    assert chat.parse(**request, logit_bias={CALL: -100}).choices[0].message.parsed


def test_a_call_can_be_forced_where_the_template_ignores_tools(server):
    with server.openai() as official:
        request = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "now"}}}
        _, content, calls, reason = whole_and_streamed(official.chat.completions, **request)
    assert (content, [(name, json.loads(text)) for name, text in calls], reason) == ("", [("now", {})], "tool_calls")


def test_a_template_file_sets_the_prompt_and_the_format_of_calls(tiny_agent, tmp_path):
    (tmp_path / "chat.jinja").write_text(XML)
    with Launched(tiny_agent, "--threads", 1, "--chat-template", tmp_path / "chat.jinja") as server:
        params = SamplingParams(seed=0, logit_bias={THINK: -100})
        answer = server.ready().client.chat(ASK["messages"], params, tools=TOOLS, tool_choice=TOOLS[0])
    (output,) = answer.outputs
    assert answer.prompt.startswith("<|im_start|>system\n[{")
    assert output.text.startswith("<tool_call>\n<function=Weather>\n<parameter=city>\n")
    assert Weather.model_validate_json(output.tool_calls[0]["function"]["arguments"], strict=True)


def test_a_grammar_lets_the_model_think_first_and_spell_an_added_token(agent):
    params = SamplingParams(seed=0, grammar='root ::= "<tool_call>" [0-9]', logit_bias={THINK: 100, END_THINK: 5})
    (output,) = agent.client.chat(ASK["messages"], params).outputs
    assert output.reasoning and re.fullmatch("<tool_call>[0-9]", output.content)


def test_closing_a_stream_aborts_it(server, client):
    aborted = client.get_stats().requests_aborted
    with server.openai() as official:
        with official.chat.completions.create(**ASK, stream=True, extra_body={"ignore_eos": True}) as stream:
            next(stream)
        wait_until(lambda: client.get_stats().requests_aborted == aborted + 1)


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"messages": []}, "messages is empty"),
        ({"messages": None}, "messages"),
        ({"messages": ["hello"]}, "messages.0"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "ud83d"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "messages[0].tool_calls"),
        ({"messages": [{"role": "assistant", "tool_calls": "f"}]}, "messages[0].tool_calls"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": 1}]}]},
            "messages[0].tool_calls",
        ),
        ({"chat_template_kwargs": {"chat_template": "mine"}}, "cannot replace"),
        ({"tools": [{"function": {"name": "f", "parameters": "any"}}]}, "tools[0]"),
        ({"max_completion_tokens": -2}, "max_completion_tokens"),
        ({"functions": [{"name": "f"}]}, "use tools"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"tools": [{"type": "web_search"}]}, "has no 'web_search' tool"),
        ({"tools": [{"type": "custom"}]}, "tools[0]"),
        ({"tools": TOOLS * 200}, "limit is 256"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": "required", "regex": "a"}, "regex or a forced tool_choice"),
        ({"tools": [UNENFORCEABLE]}, "of 'f'"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "'other'"),
        ({"tools": [UNENFORCEABLE], "tool_choice": "required"}, "of 'f'"),
        ({"tools": TOOLS, "tool_choice": {"allowed_tools": {"mode": "auto", "tools": [UNENFORCEABLE]}}}, "names 'f'"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "banana"}}}}, "banana"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_chat_is_a_400_even_when_streamed(agent, bad, named):
    status, body = agent.chat(**ASK | bad, stream=True)
    assert status == 400 and named in body["error"]["message"]


def test_null_fields_of_a_chat_are_as_if_absent(agent):
    names = ["tools", "tool_choice", "parallel_tool_calls", "response_format", "logprobs", "top_logprobs", "stream"]
    nulls = dict.fromkeys([*names, "chat_template_kwargs", "max_completion_tokens", "stop", "n"])
    assert agent.chat(**ASK, **nulls, max_tokens=5)[1]["choices"] == agent.chat(**ASK, max_tokens=5)[1]["choices"]
