"""Each format of tool calls, through its templates: what a template writes is what is parsed and what is forced."""

import json
import random
from functools import cache

import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import Field

from support.chat_templates import templates
from support.checkpoints import make_tokenizer
from support.tool_arguments import Point, Strict
from vsgl import InvalidRequestError, SamplingParams
from vsgl.protocol.calls import Chat
from vsgl.protocol.outputs import CompletionOutput
from vsgl.tokenizer_proc.chat.template import ChatTemplate
from vsgl.tokenizer_proc.inputs.grammar import write_grammar

QUESTION = {"role": "user", "content": "?"}
BYTES = LLTokenizer("byte")


class Model:
    """Stands for the tokenizer of a model with this template, whose tokens are bytes."""

    def __init__(self, text):
        wrapper = make_tokenizer()
        wrapper.chat_template = text
        self.template = ChatTemplate(wrapper)
        self.tag_ids = {}

    def writes(self, *calls):
        """The calls as the template spells them."""
        calls = [
            {"function": {"name": name, "arguments": json.dumps(value, ensure_ascii=False)}} for name, value in calls
        ]
        turn = {"role": "assistant", "content": "", "tool_calls": calls}
        text = self.template.render(Chat([QUESTION, turn], {"add_generation_prompt": False}, [tool({})]))
        text = text.rpartition("assistant")[2].removeprefix("<|end_header_id|>").rpartition("</think>")[2]
        return text.strip().removesuffix("<|im_end|>").removesuffix("<|eot_id|>")

    def reads(self, text, tools, has_schema=False, **choice):
        parser = self.template.parser(Chat([], tools=tools, **choice), "", has_schema)
        events = [event for letter in text for event in parser.push(letter, None)] + parser.push("", "stop")
        output = CompletionOutput(0, text, [], events=events)
        assert (events[-1].reason == "tool_calls") == bool(output.tool_calls)
        return output.content, [(call["function"]["name"], call["function"]["arguments"]) for call in output.tool_calls]

    def matcher(self, tools, tool_choice="required", parallel=True, **params):
        chat = Chat([QUESTION], {}, tools, tool_choice, parallel)
        return LLMatcher(BYTES, write_grammar(SamplingParams(**params), chat, "", self), log_level=0)

    def allows(self, text, *args, **kwargs):
        matcher = self.matcher(*args, **kwargs)
        return all(map(matcher.consume_token, text.encode())) and matcher.is_accepting()


model_of = cache(Model)


@pytest.fixture
def model(text, tool_format):
    assert model_of(text).template.tool_format == tool_format
    return model_of(text)


def tool(parameters, name="f", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def one_parameter(schema, **more):
    return [tool({"properties": {"a": schema}, "required": ["a"]}, **more)]


def sample(matcher, seed):
    """A random sentence of the grammar, which leans to the characters that end things."""
    chance = random.Random(seed)
    written = []
    while not matcher.is_accepting():
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:128]) if bias]
        closing = [byte for byte in allowed if byte in b'"]},\n']
        written.append(chance.choice(closing if closing and chance.random() < 0.3 else allowed))
        assert matcher.consume_token(written[-1]) and len(written) < 3000
    return bytes(written).decode()


class Arguments(Strict):
    code: str | None = Field(pattern="^[0-9]{5}$")
    short: str = Field(max_length=3)
    flag: bool
    points: list[Point] = Field(max_length=2)
    point: Point | None = None


VALUES = [
    (
        {"type": "string"},
        ["90210", "", "None", " a\n\n", "a </parameter> b", "x</parameter>", '東 "\\', "<parameter=b>."],
    ),
    ({"type": "string"}, ["<a>\n<function>\n</function>\n</a>"]),
    ({"type": "boolean"}, [True, False]),
    ({"const": True}, []),
    ({"type": ["integer", "null"]}, [None, 7]),
    ({"anyOf": [{"type": "string"}, {"type": "null"}]}, [None, "90210", "true", "none", '"quoted"']),
    ({"oneOf": [{"type": "number"}, {"type": "string", "pattern": "^1[a-z]"}]}, [1, 1.5, "1a1"]),
    ({"type": "string", "pattern": "[a-z]$", "minLength": 2}, ["1a"]),
    ({"enum": ["1", "b", 2.5, None]}, ["1", "b", 2.5, None]),
    ({"const": "12"}, ["12"]),
    ({"type": "array", "items": {"type": "boolean"}}, [[], [True, False]]),
    ({"type": "array", "items": {"$ref": "#"}}, [[{"a": [{"a": []}]}]]),
    ({"type": "object"}, [{"k": [None]}]),
    ({}, [1, "text", [1]]),
]


@templates()
def test_what_a_template_writes_is_parsed_and_can_be_forced(model):
    for schema, values in VALUES:
        for value in values:
            written = model.writes(("f", {"a": value}))
            assert model.reads(written, one_parameter(schema)) == (
                "",
                [("f", json.dumps({"a": value}, ensure_ascii=False))],
            )
            assert model.allows(written, one_parameter(schema, strict=True)) or value == "<parameter=b>.", written


@templates()
def test_whatever_is_forced_parses_to_valid_arguments(model):
    tools = [tool(Arguments.model_json_schema(), strict=True)]
    matcher = model.matcher(tools, parallel=False)
    for seed in range(5):
        text = sample(matcher.deep_copy(), seed)
        content, [(name, arguments)] = model.reads(text, tools)
        assert (content, name) == ("", "f") and Arguments.model_validate_json(arguments)
        assert ("<function=f>" in text) == (model.template.tool_format == "xml")


@templates()
def test_a_forced_call_keeps_to_its_schema(model):
    tools = one_parameter({"type": "integer"})
    for name, arguments in [("g", {"a": 1}), ("f", {}), ("f", {"a": "x"}), ("f", {"a": 1, "b": 1})]:
        assert not model.allows(model.writes((name, arguments)), tools)


@templates("hermes", "xml", "mistral", "mistral_list")
def test_several_calls_can_be_forced_unless_one_function_is_named(model):
    tools = [tool({}), tool({}, "g")]
    both = model.writes(("f", {}), ("g", {}))
    assert model.allows(both, tools) and model.reads(both, tools) == ("", [("f", "{}"), ("g", "{}")])
    assert not model.allows(both, tools, parallel=False)
    assert not model.allows(model.writes(("f", {}), ("f", {})), tools, tools[0])


@templates()
@pytest.mark.parametrize("parameters", [None, {"type": "object"}, {"properties": {}, "required": [], "title": "F"}])
def test_a_forced_call_with_no_parameters_has_an_empty_object(model, parameters):
    tools = [tool(parameters)]
    text = sample(model.matcher(tools), seed=0)
    assert text == model.writes(("f", {})) or "mistral" in model.template.tool_format  # There an id may differ.
    assert model.reads(text, tools) == ("", [("f", "{}")])


UNENFORCEABLE = [
    ({"type": "object", "propertyNames": {"maxLength": 3}}, {"k": 1}, 5),
    ({"type": "string", "format": "path", "maxLength": 2}, "/a", "/ab"),
    ({"type": "array", "uniqueItems": True, "items": {"type": "integer"}}, [1], ["x"]),
    ({"anyOf": [{"type": "string", "pattern": "(?=a)a", "maxLength": 1}]}, "a", "aa"),
    ({"type": "array", "items": {"$ref": "other.json"}, "additionalProperties": True}, [1], 5),
]


@templates()
def test_a_function_that_is_not_strict_is_enforced_as_far_as_it_can_be(model):
    for schema, good, bad in UNENFORCEABLE:
        assert model.allows(model.writes(("f", {"a": good})), one_parameter(schema))
        assert not model.allows(model.writes(("f", {"a": bad})), one_parameter(schema))
        with pytest.raises(InvalidRequestError, match="the parameters of 'f' cannot be enforced"):
            model.matcher(one_parameter(schema, strict=True))


@templates("hermes", "xml", "llama")
@pytest.mark.parametrize(
    "tools",
    [
        one_parameter({"$ref": "#/$defs/missing"}),
        one_parameter({"type": "string", "format": "date"}, strict=True),
        [tool({"anyOf": [{"properties": {"a": {"type": "string"}}}]})],
        [tool({"properties": {"a": {"type": "string"}, "<b>": {}}})],
    ],
    ids=["a broken reference", "a strict format", "a union", "an odd name"],
)
def test_a_schema_that_does_not_fit_xml_is_forced_as_json(model, tools):
    body = '{"name": "f", "arguments": {"a": "2020-01-01"}}'
    is_bare = model.template.tool_format == "llama"
    text = body.replace("arguments", "parameters") if is_bare else f"<tool_call>\n{body}\n</tool_call>"
    assert model.allows(text, tools) and model.reads(text, tools) == ("", [("f", '{"a": "2020-01-01"}')])


@templates("xml")
def test_calls_that_would_make_too_large_a_grammar_as_xml_are_forced_as_json(model):
    def tools(count, parameters):
        properties = {f"{index}": {"$ref": "#/$defs/n"} for index in range(parameters)}
        return [tool({"properties": properties, "$defs": {"n": {"type": "integer"}}}, f"f{n}") for n in range(count)]

    for large in (tools(1, 200), tools(1, 100), tools(100, 5)):
        assert model.allows('<tool_call>\n{"name": "f0", "arguments": {"0": 1}}\n</tool_call>', large)
    with pytest.raises(InvalidRequestError, match=r"tools has .* characters, and the limit is 200,000"):
        model.matcher(tools(100, 100))


@templates()
def test_a_json_answer_and_a_call_are_both_allowed(model):
    tools = [*one_parameter({"type": "array", "items": {"$ref": "#"}}), tool({}, "g")]
    for answer in ['{"name": "f", "age": 3}', '{"name": "<tool_call><function=g></function>"}', '{"city": 1}']:
        assert model.allows(answer, tools, "auto", json_schema={"type": "object"})
        assert model.reads(answer, tools, has_schema=True) == (answer, [])
    for name, arguments in [("f", {"a": [{"a": []}]}), ("g", {})]:
        call = model.writes((name, arguments))
        assert model.allows(call, tools, "auto", json_schema={"type": "array"})
        assert model.reads(call, tools, has_schema=True) == ("", [(name, json.dumps(arguments))])


@templates()
def test_allowed_tools_narrow_the_calls_but_not_the_prompt(model):
    tools = [tool({}), tool({}, "g")]
    auto, required = (
        {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[1:]}} for mode in ("auto", "required")
    )
    f, g = model.writes(("f", {})), model.writes(("g", {}))
    assert model.template.render(Chat([QUESTION], {}, tools, auto)) == model.template.render(
        Chat([QUESTION], {}, tools)
    )
    assert model.allows(g, tools, auto) and model.allows("Neither.", tools, auto)
    assert not model.allows(f, tools, auto) or model.template.tool_format == "llama"  # There it is only text.
    assert model.reads(f, tools, tool_choice=auto) == (f, []) and model.reads(g, tools, tool_choice=auto)[1]
    assert model.allows(g, tools, required) and not model.allows(f, tools, required)


@templates()
def test_under_auto_a_call_to_a_strict_function_keeps_to_its_schema_and_all_else_is_free(model, tool_format):
    tools = [*one_parameter({"type": "integer"}, strict=True), tool({}, "free")]
    good = model.writes(("f", {"a": 1}))
    for text in [
        "",
        "Any [text], with <b> and {}.",
        good,
        *(model.writes((name, {"b": "c"})) for name in ("free", "fx")),
    ]:
        assert model.allows(text, tools, "auto"), text
    for arguments in [{"a": "x"}, {}, {"a": 1, "b": 1}]:
        assert not model.allows(model.writes(("f", arguments)), tools, "auto")
    if tool_format != "llama":
        both = "First.\n" + model.writes(("free", {}), ("f", {"a": 1})) + "\nDone."
        assert model.allows(both, tools, "auto") and not model.allows(both.replace("1", "x"), tools, "auto")
    assert write_grammar(SamplingParams(), Chat([QUESTION], {}, tools[1:]), "", model) is None


@templates("hermes")
def test_a_string_may_have_unicode_escapes(model):
    written = model.writes(("f", {"a": "é中"})).replace("é中", r"\u00e9\u4e2d")
    assert model.allows(written, one_parameter({"type": "string"}))


@templates("xml")
def test_a_strict_call_without_its_opening_tag_keeps_to_its_schema_too(model):
    tools = one_parameter({"type": "integer"}, strict=True)
    good, bad = (model.writes(("f", {"a": value})).removeprefix("<tool_call>\n") for value in (1, "x"))
    assert model.allows(good, tools, "auto") and not model.allows(bad, tools, "auto")


@templates()
def test_under_none_the_model_cannot_write_a_call(model):
    tools = [tool({})]
    assert model.allows("Any text.", tools, "none") and not model.allows(model.writes(("f", {})), tools, "none")


@templates()
def test_bare_json_is_a_call_only_where_the_template_asks_for_it(model, tool_format):
    bare = '{"name": "f", "parameters": {"a": 1}}'
    assert model.reads(bare, [tool({})]) == (("", [("f", '{"a": 1}')]) if tool_format == "llama" else (bare, []))
