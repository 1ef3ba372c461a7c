import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.checkpoints import QWEN_TOKENIZER
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.calls import Chat
from vsgl.protocol.outputs import CallArguments, CallStart, Finish, Text, Thought
from vsgl.tokenizer_proc.chat.output_parser import OutputParser
from vsgl.tokenizer_proc.chat.reasoning import ReasoningParser
from vsgl.tokenizer_proc.chat.streaming import TextStream
from vsgl.tokenizer_proc.detokenizer import Detokenizer
from vsgl.tokenizer_proc.tokenizer import Tokenizer

PARAMETERS = {"properties": {"name": {"type": "string"}, "count": {"type": "integer"}}}
TOOLS = [{"function": {"name": "f", "parameters": PARAMETERS}}, {"function": {"name": "g"}}]


def call(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(body, name="f"):
    return call(f"<function={name}>\n{body}\n</function>")


def parse(pieces, opened=False, parallel=True, bare=False, reason="length", tools=TOOLS, form="hermes"):
    """Gives the thought, the text and the calls that the events add up to."""
    form = "llama" if bare else form
    parser = OutputParser(Chat([], tools=tools, parallel_tool_calls=parallel), "<think>\n" * opened, False, form)
    events = [event for piece in pieces[:-1] for event in parser.push(piece, None)]
    *events, finish = events + parser.push(pieces[-1], reason)
    assert finish.reason in (reason, "tool_calls" if reason == "stop" else None)
    thought, content, calls = "", "", []
    for event in events:
        match event:
            case Thought(text):
                assert text and not content and not calls
                thought += text
            case Text(text):
                assert text
                content += text
            case CallStart(index, name):
                assert index == len(calls)
                calls.append((name, ""))
            case _:
                assert event.text and event.index == len(calls) - 1
                calls[-1] = (calls[-1][0], calls[-1][1] + event.text)
    return thought, content, calls


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  plain <b> <think> text\n", ("", "  plain <b> <think> text\n", [])),
        ("<thin", ("", "<thin", [])),
        ("<think>\nhm\n\nso\n</think>\n\nyes </think>", ("hm\n\nso", "yes </think>", [])),
        ("<think>\n\n</think>\n\n  yes", ("", "  yes", [])),
        ("<think>\ncut </thi", ("cut </thi", "", [])),
        ("<think>" + call('{"name": "f"}') + "</think>", (call('{"name": "f"}'), "", [])),
        ("Sure.\n" + call('{"name": "f", "arguments": {"a":  [1]}}'), ("", "Sure.", [("f", '{"a":  [1]}')])),
        (
            call('{"name": "f"}') + "\n" + call('{"name":"g","arguments":{}}') + "\n",
            ("", "", [("f", "{}"), ("g", "{}")]),
        ),
        (
            call(r'{"name": "f", "arguments": {"a": "}\"</tool_call>\\"}}'),
            ("", "", [("f", r'{"a": "}\"</tool_call>\\"}')]),
        ),
        (call('{"arguments": {"a": "é"}, "name": "f"}'), ("", "", [("f", '{"a": "é"}')])),
        (call(r'{"name": "f", "arguments": "{\"a\": 1}"}'), ("", "", [("f", '{"a": 1}')])),
        (call('{"name": "f", "parameters": {"a": 1}}'), ("", "", [("f", '{"a": 1}')])),
        ('<tool_call>\n{"name": "f", "arguments": {}}\nDone.', ("", "Done.", [("f", "{}")])),
        ("Use <tool_call> so: " + call('{"name": "f"}'), ("", "Use <tool_call> so:", [("f", "{}")])),
        (
            call('{"name": "f", "arguments": {"a": "5"in"}}') + call('{"name": "g"}'),
            ("", "", [("f", '{"a": "5"in"}}'), ("g", "{}")]),
        ),
        (call('["f"]'), ("", call('["f"]'), [])),
        (call("<function=f><parameter=other>a b</parameter></function>"), ("", "", [("f", '{"other": "a b"}')])),
        (
            call("<function=f><parameter=other>a</parameter></parameter></function>"),
            ("", "", [("f", '{"other": "a"}')]),
        ),
        ("So " + call("no JSON") + " then", ("", "So " + call("no JSON") + " then", [])),
        ('<tool_call>\n{"name": "f", "argu', ("", '<tool_call>\n{"name": "f", "argu', [])),
        ('<tool_call>\n{"name": "f", "arguments": {"a": "cu', ("", "", [("f", '{"a": "cu')])),
        (call('{"name": "f", "arguments": {"a": 1') + "ok", ("", "ok", [("f", '{"a": 1\n')])),
        (
            call("<function=f>\n<parameter=name>\n1\n</parameter>\n<parameter=count>\n1\n</parameter>\n</function>"),
            ("", "", [("f", '{"name": "1", "count": 1}')]),
        ),
        (call("<function=g>\n<parameter=name>\n1\n</parameter>\n</function>"), ("", "", [("g", '{"name": 1}')])),
        (call('{"name": "f", "arguments": {}}, {"name": "g"}'), ("", "", [("f", "{}"), ("g", "{}")])),
        (call('{"name": "f"}\n{"name": "g", "arguments": {}}}'), ("", "", [("f", "{}"), ("g", "{}")])),
        (call('[{"name": "f", "arguments": {}, "id": "}"},\n{"name": "g"}]'), ("", "", [("f", "{}"), ("g", "{}")])),
        (call('{"type": "function", "function": {"name": "g", "arguments": {}}}'), ("", "", [("g", "{}")])),
        (call(r'{"arguments": {"a": "\ud83d"}, "name": "f"}'), ("", "", [("f", r'{"a": "\ud83d"}')])),
        (call('[{"name": 1}, {"name": "g"}]'), ("", '{"name": 1}', [("g", "{}")])),
        (call('{"name": "h", "arguments": { "a": 1}}'), ("", "", [("h", '{ "a": 1}')])),
        (call('{"name": "h"}'), ("", "", [("h", "{}")])),
        (xml("<parameter=input>\n*** Patch\n</parameter>", "h"), ("", "", [("h", '{"input": "*** Patch"}')])),
        (call('{"name": "f", "count": 1}'), ("", "", [("f", '{"count": 1}')])),
        (call('{"name": "f", "arguments": {"a": "b\n\tc"}}'), ("", "", [("f", r'{"a": "b\n\tc"}')])),
        (call('{"arguments": {"a": "b\n\tc"}, "name": "f"}'), ("", "", [("f", r'{"a": "b\n\tc"}')])),
        (call('{"name": "f", "arguments": {"a": "b \\\nc"}}'), ("", "", [("f", r'{"a": "b \\\nc"}')])),
        (call('{"name": "f", "arguments": "{\\"a\\": \\"b\nc\\"}"}'), ("", "", [("f", r'{"a": "b\nc"}')])),
        (xml("<parameter=count>\n\n</parameter>\n<parameter=name>\n\n</parameter>"), ("", "", [("f", '{"name": ""}')])),
        ("a[0] [TOOL_CALLS]g[ARGS]{}", ("", "a[0] [TOOL_CALLS]g[ARGS]{}", [])),
        (xml("<parameter=name>\na </parameter> b\n</parameter>"), ("", "", [("f", '{"name": "a </parameter> b"}')])),
        (xml("<parameter=name>\na\n<parameter=count>\n1"), ("", "", [("f", '{"name": "a", "count": 1}')])),
        (xml('<parameter="name">a<parameter=count>1'), ("", "", [("f", '{"name": "a", "count": 1}')])),
        (xml("<parameter=name>\n<parameter=x>\n</parameter>"), ("", "", [("f", '{"name": "<parameter=x>"}')])),
        (call("<function=f>\n<parameter=count>\n1"), ("", "", [("f", '{"count": 1}')])),
        (call("<function=f>\n<parameter=count>\n1\n</parameter>"), ("", "", [("f", '{"count": 1}')])),
        ("So.\n" + xml("<parameter=count>1</parameter>")[12:], ("", "So.", [("f", '{"count": 1}')])),
        ("<function=g></function>\n<function=g></function>", ("", "", [("g", "{}"), ("g", "{}")])),
        ("<function=f><parameter=name>\ncu", ("", "", [("f", '{"name": "cu')])),
        ("Write <function=f> to call it.", ("", "Write <function=f> to call it.", [])),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_text_is_split_into_thought_content_and_calls(text, expected):
    assert parse([text]) == parse(list(text)) == expected


@pytest.mark.parametrize(
    "text",
    [call('{"name": "NAME", "arguments": {...}}'), call('{"name": ""}'), call('{"name": 1, "a": "\n"}'), xml("", "")],
)
def test_a_call_that_is_not_well_formed_is_text(text):
    assert parse(list(text)) == ("", text, [])


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ('[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "a1b2c3d4e"}]', "", [("f", '{"a": 1}')]),
        ('So [1].[TOOL_CALLS][{"name": "f"}, {"name": "h"}]', "So [1].", [("f", "{}"), ("h", "{}")]),
        ('[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}', "", [("f", '{"a": 1}'), ("g", "{}")]),
        ("[TOOL_CALLS] is a tag, as <tool_call> is", None, []),
    ],
)
def test_mistrals_calls_are_read_in_both_of_its_formats(text, content, calls):
    expected = ("", text if content is None else content, calls)
    assert parse([text], form="mistral") == parse(list(text), form="mistral_list") == expected


@pytest.mark.parametrize("kind", ["integer", "boolean", "array"])
def test_an_empty_xml_value_that_cannot_be_a_string_is_left_out_or_is_null(kind):
    for required, expected in [([], "{}"), (["a"], '{"a": null}')]:
        parameters = {"properties": {"a": {"type": kind}}, "required": required}
        tools = [{"function": {"name": "f", "parameters": parameters}}]
        assert parse([xml("<parameter=a>\n\n</parameter>")], tools=tools) == ("", "", [("f", expected)])


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (' {"name": "f", "parameters": {"a":  1}}\n', "", [("f", '{"a":  1}')]),
        ('<|python_tag|>{"type": "function", "name": "f", "parameters": {}}', "", [("f", "{}")]),
        ('{"name": "f", "parameters": {}}; {"name": "g"}\nDone.', "Done.", [("f", "{}"), ("g", "{}")]),
        (call('{"name": "g"}'), "", [("g", "{}")]),
        ('{"name": "h", "parameters": {}}', "", [("h", "{}")]),
        ('{"name": "Ada"}', None, []),
        ('{"name": "f", "age": 3} ', None, []),
        ('Write {"name": "f", "parameters": {}}', None, []),
        ("[1] {not JSON", None, []),
    ],
)
def test_bare_json_is_a_call_if_it_opens_the_answer_and_has_a_calls_keys(text, content, calls):
    assert parse([text], bare=True) == parse(list(text), bare=True) == ("", text if content is None else content, calls)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, " FALSE ", False),
        ({"type": "bool"}, "True", True),
        ({"type": "STRING"}, "1", "1"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": ["string", "null"]}, "90210", "90210"),
        ({"type": ["string", "number"]}, "90210", 90210),
        ({"allOf": [{"$ref": "#/$defs/zip~1code"}]}, "90210", "90210"),
        ({"$ref": "#/$defs/loop"}, "90210", 90210),
        ({"$ref": "#/type/nowhere"}, "90210", 90210),
        ({"maxLength": 5}, "90210", "90210"),
        ({"type": "array"}, "['a\\d', True, None]", ["a\\d", True, None]),
        ({"type": "array"}, '[{"old": "a\nb"}]', [{"old": "a\nb"}]),
        ({"type": "array"}, "{1, 2}", "{1, 2}"),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "many", "many"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_an_xml_value_is_typed_by_its_schema_however_that_is_spelt(schema, text, value):
    definitions = {"$defs": {"zip/code": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}}
    listed = {"properties": {"a": schema}}
    for root in (listed, {"allOf": [listed]}, {"additionalProperties": schema}):
        tools = [{"function": {"name": "f", "parameters": root | definitions}}]
        parsed = parse([xml(f"<parameter=a>\n{text}\n</parameter>")], tools=tools)
        assert parsed == ("", "", [("f", json.dumps({"a": value}))])


def test_an_xml_string_is_streamed_and_a_stop_after_its_closing_tag_ends_the_call():
    parser = OutputParser(Chat([], tools=TOOLS), "", False)
    assert parser.push("<function=f>\n<parameter=name>\nso", None) == [
        CallStart(0, "f"),
        CallArguments(0, '{"name": "so'),
    ]
    assert parser.push("\n</parameter>", "stop") == [CallArguments(0, '"}'), Finish("tool_calls")]


@pytest.mark.parametrize("block", [call('{"name": "g", "arguments": {}}'), xml("", "g")], ids=["json", "xml"])
def test_calls_that_end_a_thought_which_never_closes_are_calls(block):
    for cut in (list, lambda text: [text]):
        draft = f"Maybe {block} or <tool_call> no."
        assert parse(cut(f"{draft}\n{block}\n{block}\n"), True, reason="stop") == (draft, "", [("g", "{}")] * 2)
        assert parse(cut(f"So {block}"), True, reason="length") == (f"So {block}", "", [])
        assert parse(cut(f"So {block}</think>"), True, reason="stop") == (f"So {block}", "", [])
        assert parse(cut(f"{draft} "), True, reason="stop") == (f"{draft} ", "", [])
    assert OutputParser(Chat([], tools=TOOLS), "<think>", False).push(block, "stop")[-1] == Finish("tool_calls")


def test_a_thought_goes_on_streaming_after_a_draft_of_a_call():
    draft = call('{"name": "g"}') + " Or not."
    assert OutputParser(Chat([], tools=TOOLS), "<think>", False).push(draft, None) == [Thought(draft)]


def test_with_no_tools_a_call_is_text():
    text = call('{"name": "f"}')
    assert parse(["<think>hm</think>", text], tools=[]) == ("hm", text, [])


def test_tags_in_a_json_answer_are_text():
    text = json.dumps(["<tool_call><function=f></function></tool_call>"])
    parser = OutputParser(Chat([], tools=TOOLS), "", has_json_schema=True)
    assert [parser.push("", None), parser.push(text, "stop")] == [[], [Text(text), Finish("stop")]]


def test_events_come_in_the_order_of_the_text_and_say_that_it_ended_with_a_call():
    text = "<think>hm</think>One." + call('{"name": "f", "arguments": {}}') + "Two."
    events = OutputParser(Chat([], tools=TOOLS), "", False).push(text, "stop")
    called = [CallStart(0, "f"), CallArguments(0, "{}")]
    assert events == [Thought("hm"), Text("One."), *called, Text("Two."), Finish("tool_calls")]


def test_a_prompt_can_open_the_thought():
    assert parse(["hm\n</think>\n\nyes"], opened=True) == ("hm", "yes", [])


def test_calls_after_the_first_can_be_dropped():
    text = call('{"name": "f", "arguments": {"a": 1}}') + call('{"name": "g", "arguments": {"b": 2}}')
    assert parse(list(text), parallel=False) == parse([text], parallel=False) == ("", "", [("f", '{"a": 1}')])


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "\n", " ", "<", "{", "}", '"', "\\", "a", "</t"]
FRAGMENTS += ['<tool_call>\n{"name": "f", "arguments": {', '{"name": "g"}', "}}\n</tool_call>"]
XML_FRAGMENTS = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=name>", "<parameter=count>"]
XML_FRAGMENTS += ["</parameter>", "<function=f>\n<parameter=name>\n", "</think>", "\n", " ", "<", "1", '"', "</p"]
BARE_FRAGMENTS = ['{"name": "f", "parameters": {', '{"name": "g"}', "<|python_tag|>", *'{}[],; \n"\\<a']
MISTRAL_FRAGMENTS = ["[TOOL_CALLS]", "[TOOL_CALLS]f[ARGS]{", "[CALL_ID]", "[ARGS]", '{"name": "g"}', *'{}[], \n"\\f']
ALPHABETS = {"hermes": FRAGMENTS, "xml": XML_FRAGMENTS, "llama": BARE_FRAGMENTS, "mistral": MISTRAL_FRAGMENTS}


@pytest.mark.parametrize("form", ALPHABETS)
@settings(max_examples=500)
@given(st.data(), st.sets(st.integers(0, 120)), st.booleans(), st.sampled_from(["stop", "length"]))
def test_where_the_stream_is_cut_changes_nothing(form, data, cuts, opened, reason):
    text = "".join(data.draw(st.lists(st.sampled_from(ALPHABETS[form]), max_size=14)))
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    how = {"opened": opened, "form": form, "reason": reason}
    thought, content, calls = parse([text], **how)
    assert parse(pieces, **how) == parse([*text, ""], **how) == (thought, content, calls)
    if not calls and "think>" not in text:  # What is no call is not lost.
        assert thought + content == (text.lstrip("\n") if opened else text)


@pytest.mark.skipif(not QWEN_TOKENIZER.exists(), reason="needs Qwen3's tokenizer")
def test_what_the_real_template_writes_is_read_back_token_by_token():
    qwen, question = Tokenizer(Checkpoint(QWEN_TOKENIZER)), {"role": "user", "content": "Weather?"}
    calls = [("f", json.dumps({"name": "東京 🫠"}, ensure_ascii=False)), ("g", "{}")]
    tools = [{"type": "function", "function": {"name": name}} for name, _ in calls]
    turn = {"role": "assistant", "content": "Looking.", "reasoning": "Two places.\nAsk."}
    turn["tool_calls"] = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    prompt = qwen.template.render(Chat([question], tools=tools))
    whole = qwen.template.render(Chat([question, turn], {"add_generation_prompt": False}, tools))
    assert whole.startswith(prompt) and '"name": "g"' in prompt
    detokenizer = Detokenizer(qwen, qwen.encode(prompt))
    pieces = [detokenizer.push(token) for token in qwen.encode(whole.removeprefix(prompt).rstrip())]
    assert parse(pieces) == (turn["reasoning"], "Looking.", calls)


@pytest.mark.parametrize(
    ("before", "piece", "after"),
    [
        ("<tool_call>\n<function=f>\n<parameter=name>\n", "word", "\n</parameter>\n</function>\n</tool_call>"),
        ("so", " ", "long"),
        ("<think>so", " ", "long"),
        ("<think>", "<tool_call>{", "so"),
        ("", "<tool_call>", ""),
        ('{"a": "', "word", '"}'),
        ("<function=f><parameter=name>", "</parameter> ", "."),
    ],
)
def test_text_that_is_held_back_is_read_a_bounded_number_of_times(monkeypatch, before, piece, after):
    pieces = [before, *[piece] * 5000, after]
    expected = parse(["".join(pieces)], bare=True)
    read = []

    def count(owner, method, length):
        usual = getattr(owner, method)

        def counted(self, *args, **kwargs):
            result = usual(self, *args, **kwargs)
            read.append(length(self, result))
            return result

        monkeypatch.setattr(owner, method, counted)

    count(ReasoningParser, "push", lambda parser, _: len(parser.held))
    count(TextStream, "extend", lambda stream, _: len(stream.text))
    count(TextStream, "since", lambda _, text: len(text))
    assert parse(pieces, bare=True) == expected and piece * 5000 in str(expected)
    assert sum(read) < 200 * len("".join(pieces))  # Reading it all at every token would make this 2,500.
