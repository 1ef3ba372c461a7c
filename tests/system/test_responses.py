"""`/v1/responses` through the official client, whose types also check every answer and event."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from support.agents import OSLO, SCHEMA, Weather, call_text, read_events, saying
from support.checkpoints import THINK
from support.servers import KEY
from vsgl import SamplingParams

ASK = {"model": "any", "input": "hello world"}
WEATHER = {"type": "function", "name": "weather", "description": "Now.", "parameters": SCHEMA, "strict": True}
NO_PARAMETERS = {"type": "object", "properties": {}}
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def responses(agent):
    with agent.openai(KEY) as official:
        yield official.responses


def gist(response):
    ids = {"id", "call_id", "parsed_arguments"}
    items = [item.model_dump(exclude=ids, exclude_none=True, warnings=False) for item in response.output]
    return response.status, items, response.usage.output_tokens


def whole_and_streamed(responses, **request):
    whole = responses.create(**ASK | request)
    Response.model_validate(whole.to_dict())
    with responses.stream(**ASK | request) as stream:  # This checks the order of the events.
        *_, last = stream
    events = list(responses.create(**ASK | request, stream=True))
    assert gist(events[-1].response) == gist(whole) and last.type == events[-1].type == f"response.{whole.status}"
    assert [EVENT.validate_python(event.to_dict()).sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    for item in (item for item in done if item.type != "tool_search_call"):  # That kind has no deltas.
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        text = item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input
        assert "".join(deltas) == text
    return whole


def is_the_prompt_of(agent, request, messages, **options):
    """The second of two equal prompts finds all of the first's whole pages in the cache."""
    ids = agent.client.chat(messages, SamplingParams(max_tokens=1), **options).prompt_token_ids
    status, body = agent.call("POST", "/v1/responses", request | {"max_output_tokens": 1})
    assert status == 200, body
    usage = body["usage"]
    return (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (
        len(ids),
        (len(ids) - 1) // 16 * 16,
    )


def test_the_answer_is_that_of_the_same_chat(responses, agent):
    messages = [{"role": "system", "content": "the quick brown fox " * 9}, {"role": "user", "content": "hello world"}]
    extra = {"seed": 0, "ignore_eos": True, "logit_bias": {THINK: -100}}
    expected = agent.client.chat(messages, SamplingParams(max_tokens=9, temperature=0.7, **extra))
    request = {"instructions": messages[0]["content"], "max_output_tokens": 9, "temperature": 0.7, "extra_body": extra}
    response = whole_and_streamed(responses, **request)
    assert response.output_text == expected.outputs[0].text
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    tokens = len(expected.prompt_token_ids)
    assert (response.usage.input_tokens, response.usage.total_tokens) == (tokens, tokens + 9)
    assert response.usage.input_tokens_details.cached_tokens == (tokens - 1) // 16 * 16


def test_a_thought_text_and_calls_are_items_in_order(responses):
    text = f"<think>\nhm\n</think>\n\nWait.\n{call_text()}\n{call_text()}"
    response = whole_and_streamed(responses, tools=[WEATHER], **saying(text))
    thought, message, first, second = response.output
    assert (response.status, thought.content[0].text, message.content[0].text) == ("completed", "hm", "Wait.")
    assert (first.name, first.arguments) == ("weather", OSLO) and first.call_id != second.call_id
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < len("<think>\nhm\n</think>\n\nWait.")
    assert whole_and_streamed(responses, **saying("")).output_text == ""


def test_structured_output_and_forced_calls(responses):
    quiet = ASK | {"reasoning": {"effort": "none"}, "extra_body": {"seed": 0}}
    assert isinstance(responses.parse(**quiet, text_format=Weather).output_parsed, Weather)
    anything = responses.create(**quiet, text={"format": {"type": "json_object"}}, max_output_tokens=2)
    assert anything.output_text.startswith("{")
    tools = [{"type": "function", "name": "other"}, WEATHER]
    named = {"type": "function", "name": "weather"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        (call,) = responses.create(**quiet, tools=tools, tool_choice=choice, parallel_tool_calls=False).output
        assert call.name == "weather" and Weather.model_validate_json(call.arguments)


def test_a_coding_agents_namespaces_and_custom_tools_make_the_round_trip(responses, agent):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "a: b"}}
    tools = [{"type": "web_search"}, patch, {"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}]
    text = "\n".join([call_text("sky.weather"), call_text("patch", json.dumps({"input": 'a\n"b"'}))])
    first = whole_and_streamed(responses, tools=tools, **saying(text))
    function, custom = first.output
    assert (function.namespace, function.name, custom.type, custom.input) == (
        "sky",
        "weather",
        "custom_tool_call",
        'a\n"b"',
    )
    results = [
        {"type": "function_call_output", "call_id": function.call_id, "output": "rain"},
        {
            "type": "custom_tool_call_output",
            "call_id": custom.call_id,
            "output": [{"type": "input_text", "text": "ok"}],
        },
    ]
    history = [{"role": "user", "content": "hello world"}, *first.output, *results]
    second = responses.create(model="any", input=history, tools=tools, **saying("Done."))
    written = agent.client.tokenize(
        f"{text}<|im_end|>\n<|im_start|>tool\nrain<|im_end|>\n<|im_start|>tool\nok<|im_end|>\n"
    )
    opening = agent.client.tokenize("<|im_start|>assistant\n")
    assert second.usage.input_tokens == first.usage.input_tokens + len(written) + len(opening)
    for arguments in ('{"text": 1}', '{"input": }'):
        assert (
            responses.create(**ASK, tools=[patch], **saying(call_text("patch", arguments))).output[0].input == arguments
        )


@pytest.mark.parametrize("kept", ["content", "encrypted_content", "summary"])
def test_a_thought_is_read_back_from_wherever_the_client_keeps_it(responses, agent, kept):
    thought = "the lazy dog, " * 6 + "so"
    said = saying(f"<think>\n{thought}\n</think>\n\nWait.\n{call_text()}")
    item, *rest = responses.create(**ASK, tools=[WEATHER], include=["reasoning.encrypted_content"], **said).to_dict()[
        "output"
    ]
    item = {"type": "reasoning", kept: item[kept] or [{"type": "summary_text", "text": thought}]}
    question = {"role": "user", "content": "hello world"}
    call = {"function": {"name": "weather", "arguments": OSLO}}
    messages = [question, {"role": "assistant", "content": "Wait.", "reasoning": thought, "tool_calls": [call]}]
    assert is_the_prompt_of(agent, {"input": [question, item, *rest]}, messages)


def test_added_tools_and_the_items_of_hosted_ones_stand_where_they_came(agent):
    question = {"role": "user", "content": "hello world " * 9}
    later = {"type": "function", "name": "later"}
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [WEATHER]},
        question,
        {"type": "web_search_call", "id": "1"},
        {"type": "shell_call", "id": "2", "status": "completed", "action": "ls"},
        {"type": "shell_call_output", "output": "a.py"},
        {"type": "additional_tools", "role": "developer", "tools": [later]},
    ]
    defined = {"type": "function", "function": {"name": "later", "description": "", "parameters": NO_PARAMETERS}}
    messages = [
        question,
        {"role": "assistant", "content": '{"type": "shell_call", "action": "ls"}'},
        {"role": "tool", "content": '{"type": "shell_call_output", "output": "a.py"}'},
        {
            "role": "system",
            "content": f"You can now call these functions too:\n<tools>\n{json.dumps(defined)}\n</tools>",
        },
    ]
    tools = [{"type": "function", "function": {key: WEATHER[key] for key in list(WEATHER)[1:]}}]
    assert is_the_prompt_of(agent, {"input": items, "store": True, "prompt": ""}, messages, tools=tools)


def test_a_search_for_tools_is_an_item_of_its_own_and_what_it_found_can_be_called(responses):
    search = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {"type": "string"}}}}
    (call,) = whole_and_streamed(
        responses, tools=[search], **saying(call_text("tool_search", '{"query": "sky"}'))
    ).output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "sky"})
    found = [{"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER | {"defer_loading": True}]}]
    history = [
        {"role": "user", "content": "?"},
        call,
        {"type": "tool_search_output", "call_id": call.call_id, "tools": found},
    ]
    (call,) = responses.create(model="any", input=history, tools=[search], **saying(call_text("sky.weather"))).output
    assert (call.namespace, call.name, call.arguments) == ("sky", "weather", OSLO)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ({"previous_response_id": "resp_1"}, "send the whole conversation"),
        ({"input": [{"id": "msg_1"}]}, "send the whole conversation"),
        ({"input": []}, "input is empty"),
        ({"input": 1}, "input"),
        ({"input": [{"role": "robot", "content": ""}]}, "input[0]"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0]"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "a tool must be"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "'f'"),
        ({"text": {"format": {"type": "xml"}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "banana"}}}}, "banana"),
        ({"max_output_tokens": -2}, "max_output_tokens"),
        ({"tools": [{"type": "web_search"}]}, "has no 'web_search' tool"),
        ({"tools": [WEATHER | {"parameters": {"default": float("nan")}}]}, "tools cannot be repeated"),
        ({"text": {"format": {"type": "text", "name": float("inf")}}}, "text cannot be repeated"),
        ({"input": [{"type": "compaction", "encrypted_content": "?"}]}, "only OpenAI's models can read"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "needs a string as its image_url"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "file"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_request_is_a_400(agent, bad, named, stream):
    status, body = agent.call("POST", "/v1/responses", ASK | bad | {"stream": stream})
    assert status == 400 and named in body["error"]["message"]


def test_errors_have_openais_codes(responses, agent):
    with pytest.raises(openai.BadRequestError, match="prompt is too long") as refusal:
        responses.create(model="any", input="~" * 5000, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    endless = ASK | {"stream": True, "regex": "a{9000}", "timeout": 0.3}
    *_, (name, last) = read_events(agent.send("POST", "/v1/responses", endless).getresponse())
    error = EVENT.validate_python(last).response.error
    assert (name, error.code) == ("response.failed", "server_error") and "timeout of 0.3 s" in error.message
