"""`/v1/messages` through Anthropic's own client."""

import anthropic
import pytest
from anthropic.types import Message

from support.agents import OSLO, SCHEMA, Weather, call_text, saying
from support.checkpoints import THINK
from support.servers import KEY
from vsgl import SamplingParams

QUESTION = {"role": "user", "content": "hello world"}
ASK = {"model": "claude-any", "max_tokens": 500, "messages": [QUESTION]}
THINKING = {"thinking": {"type": "adaptive"}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
WEATHER = {"name": "weather", "description": "Now.", "input_schema": SCHEMA}
AS_FUNCTION = {"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": SCHEMA}}


@pytest.fixture
def messages(agent):
    with agent.anthropic(KEY) as official:
        yield official.messages


def whole_and_streamed(messages, /, **request):
    def gist(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True, warnings=False) for block in message.content]
        usage = message.usage
        prompt_tokens = usage.input_tokens + usage.cache_read_input_tokens
        return blocks, message.stop_reason, message.stop_sequence, prompt_tokens, usage.output_tokens

    whole = Message.model_validate(messages.create(**ASK | request).to_dict())
    with messages.stream(**ASK | request) as stream:
        assert gist(stream.get_final_message()) == gist(whole)
    return whole


def is_the_prompt_of(agent, request, chat, **options):
    """The second of two equal prompts finds all of the first's whole pages in the cache."""
    ids = agent.client.chat(chat, SamplingParams(max_tokens=1), **options).prompt_token_ids
    assert agent.call("POST", "/v1/messages/count_tokens", request) == (200, {"input_tokens": len(ids)})
    usage = agent.call("POST", "/v1/messages?beta=true", request | {"max_tokens": 1})[1]["usage"]
    cached = (len(ids) - 1) // 16 * 16
    return (usage["input_tokens"], usage["cache_read_input_tokens"]) == (len(ids) - cached, cached)


def test_the_answer_is_that_of_the_same_chat_with_thinking_off(messages, agent):
    system = "the quick brown fox " * 9
    extra = {"seed": 0, "ignore_eos": True, "logit_bias": {THINK: -100}, "top_k": 5}
    chat = [{"role": "system", "content": system}, QUESTION]
    expected = agent.client.chat(chat, SamplingParams(max_tokens=9, **extra), **NO_THINKING)
    message = whole_and_streamed(messages, system=system, max_tokens=9, extra_body=extra)
    assert (message.content[0].text, message.stop_reason) == (expected.outputs[0].text, "max_tokens")
    counted = messages.count_tokens(model="any", system=system, messages=[QUESTION]).input_tokens
    assert (
        counted == len(expected.prompt_token_ids) == message.usage.input_tokens + message.usage.cache_read_input_tokens
    )


def test_a_thought_text_and_calls_are_blocks_in_order(messages):
    text = f"<think>\nhm\n</think>\n\nWait.\n{call_text()}\n{call_text()}"
    thinking = {"type": "enabled", "budget_tokens": 1024}
    message = whole_and_streamed(messages, tools=[WEATHER], thinking=thinking, **saying(text))
    thought, said, first, second = message.content
    assert (thought.thinking, said.text, message.stop_reason) == ("hm", "Wait.", "tool_use") and thought.signature
    assert (first.name, first.input) == ("weather", {"city": "Oslo"}) and first.id != second.id


def test_why_it_stopped(messages):
    assert whole_and_streamed(messages, **saying("one two")).stop_reason == "end_turn"
    message = whole_and_streamed(messages, stop_sequences=["x", " tw"], **saying("one two"))
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one", "stop_sequence", " tw")


@pytest.mark.parametrize("arguments", ['{"city": }', '{"city": 1e999}', '"[1]"'])
def test_arguments_that_are_no_object_are_an_error_and_never_another_call(messages, arguments):
    request = ASK | {"tools": [WEATHER]} | saying("So.\n" + call_text(arguments=arguments))
    with pytest.raises(anthropic.InternalServerError, match="called weather with arguments that are not a JSON object"):
        messages.create(**request)
    events = []
    with pytest.raises(anthropic.APIStatusError, match="not a JSON object"):
        events.extend(messages.create(**request, stream=True))
    assert [event.index for event in events if event.type == "content_block_stop"] in ([], [0])


def test_a_call_that_is_cut_off_is_never_a_whole_one(messages):
    request = ASK | {"tools": [WEATHER], "stop_sequences": ["slo"]} | saying(call_text())
    (text,) = messages.create(**request).content
    assert text.text == 'weather({"city": "O'
    events = list(messages.create(**request, stream=True))
    assert events[-3].delta.partial_json == '{"city": "O' and "content_block_stop" not in [one.type for one in events]


def test_a_full_context_is_not_max_tokens(messages):
    long = {"messages": [{"role": "user", "content": "~" * 4950}], "extra_body": {"ignore_eos": True, "seed": 0}}
    assert whole_and_streamed(messages, **long).stop_reason == "model_context_window_exceeded"


def test_every_block_that_holds_text_reaches_the_model(agent):
    words = [{"type": "text", "text": "the quick brown fox"}]
    binary = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    blocks = [
        {"type": "search_result", "source": "https://a.example", "title": "A", "content": words},
        {"type": "document", "title": "B", "context": "old", "source": {"type": "content", "content": words}},
        {"type": "tool_reference", "tool_name": "other"},
        {"type": "web_fetch_tool_result", "id": "1", "content": {"url": "b.example", "content": binary}},
        binary,
    ]
    request = {"messages": [QUESTION, {"role": "user", "content": [{"type": "tool_result", "content": blocks}]}]}
    lines = ["Title: A", "Source: https://a.example", words[0]["text"], "Title: B", "Context: old", words[0]["text"]]
    lines.append('{"type": "tool_reference", "tool_name": "other"}')
    lines.append(
        '{"type": "web_fetch_tool_result", '
        '"content": {"url": "b.example", "content": {"type": "document", "source": {"type": "base64"}}}}'
    )
    lines.append("[The document here was left out, since this model reads only text.]")
    assert is_the_prompt_of(agent, request, [QUESTION, {"role": "tool", "content": "\n".join(lines)}], **NO_THINKING)


def test_no_tool_is_deferred_where_the_search_would_be_the_servers(agent):
    other = WEATHER | {"name": "other"}
    tools = [{"type": "tool_search_tool_regex_20251119"}, WEATHER | {"defer_loading": True}, other]
    shown = [AS_FUNCTION, {"type": "function", "function": AS_FUNCTION["function"] | {"name": "other"}}]
    assert is_the_prompt_of(agent, {"messages": [QUESTION], "tools": tools}, [QUESTION], tools=shown, **NO_THINKING)


def test_structured_output_and_forced_calls(messages):
    assert isinstance(messages.parse(**ASK, output_format=Weather).parsed_output, Weather)
    for choice in ({"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}):
        (call,) = messages.create(**ASK, tools=[WEATHER | {"strict": True}], tool_choice=choice).content
        assert Weather(**call.input)
    unshown = messages.create(**ASK, tools=[WEATHER], tool_choice={"type": "none"}, **saying(call_text()))
    assert unshown.content[0].text == call_text()


def test_a_coding_agents_request_is_the_chat_that_it_means(agent):
    rules = "the quick brown fox " * 9
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}, {"type": "text", "text": rules}]
    turn = [
        {"type": "thinking", "thinking": "hm", "signature": "vsgl"},
        {"type": "redacted_thinking", "data": "?"},
        {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}},
    ]
    image = {"type": "image", "source": {"type": "base64", "data": ""}}
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": [image], "is_error": True},
        {"type": "tool_result", "tool_use_id": "2", "content": "gone", "is_error": True},
        {"type": "document", "source": {"type": "text", "data": "a page"}},
        {"type": "text", "text": "go on", "cache_control": {"type": "ephemeral"}},
    ]
    history = [QUESTION, {"role": "assistant", "content": turn}, {"role": "user", "content": results}]
    history.append({"role": "system", "content": "the lazy dog"})
    tools = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]
    request = {"system": system, "messages": history, "tools": tools, "output_config": {"effort": "high"}, **THINKING}
    call = {"function": {"name": "weather", "arguments": OSLO}}
    chat = [
        {"role": "system", "content": rules},
        QUESTION,
        {"role": "assistant", "reasoning": "hm", "tool_calls": [call]},
        {"role": "tool", "content": "Error:\n[The image here was left out, since this model reads only text.]"},
        {"role": "tool", "content": "Error: gone"},
        {"role": "user", "content": "a page\ngo on"},
        history[-1],
    ]
    assert is_the_prompt_of(agent, request, chat, tools=[AS_FUNCTION])


def test_a_final_assistant_message_is_continued(server, hf_tokenizer):
    for begun in ("the fox", ""):
        request = {"messages": [QUESTION, {"role": "assistant", "content": begun}]}
        prompt = f"<|im_start|>user\nhello world<|im_end|>\n<|im_start|>assistant\n{begun}"
        expected = server.client.generate(prompt, SamplingParams(max_tokens=5, temperature=0)).outputs[0].text
        _, message = server.call("POST", "/v1/messages", request | {"max_tokens": 5, "temperature": 0})
        assert message["content"] == [{"type": "text", "text": expected}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "content": [{"type": "tool_use"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "~" * 5000}]}, "prompt is too long: 5"),
        ({"system": 1}, "system"),
        ({"tools": [{"input_schema": {}}]}, "tools[0]"),
        ({"tool_choice": {"type": "some"}}, "tool_choice"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "has no 'web_search_20250305' tool"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "needs a source"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "document"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_request_is_a_400_in_anthropics_shape(agent, bad, named, stream):
    status, body = agent.call("POST", "/v1/messages", ASK | bad | {"stream": stream})
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert named in body["error"]["message"]


def test_a_wrong_key_and_a_failure_in_the_stream_are_the_clients_errors(agent, messages):
    with agent.anthropic("wrong") as official, pytest.raises(anthropic.AuthenticationError) as refusal:
        official.messages.create(**ASK)
    assert refusal.value.body["error"]["type"] == "authentication_error"
    stream = messages.create(**ASK | {"max_tokens": 9000}, stream=True, extra_body={"regex": "a{9000}", "timeout": 0.3})
    with pytest.raises(anthropic.APIStatusError, match=r"timeout of 0\.3 s"):
        list(stream)
