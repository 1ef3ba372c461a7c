"""The formats of gpt-oss and Gemma 4, from a chat to its prompt, its grammar and its events, with no worker."""

import json
import random
import re
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher
from pydantic import Field

from support.chat_templates import PUBLISHED
from support.checkpoints import IM_END
from support.marker_formats import EARLY_GEMMA, GEMMA, GEMMA_3, GEMMA_TOKENS, HARMONY, HARMONY_TOKENS, with_template
from support.stand_ins import MODEL, kv_pages
from support.tool_arguments import Point, Strict
from vsgl import InvalidRequestError, SamplingParams
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.calls import Chat, Generate
from vsgl.protocol.messages import Progress
from vsgl.protocol.outputs import CallStart, CompletionOutput
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.chat import step_limit
from vsgl.tokenizer_proc.chat.format_tagged import TaggedFormat
from vsgl.tokenizer_proc.inputs.processor import InputProcessor
from vsgl.tokenizer_proc.requests.generation import GenerationRequest
from vsgl.tokenizer_proc.requests.request import Caller
from vsgl.worker_proc.thinking import Thought
from vsgl.worker_proc.vocabulary import index_vocabulary

LARGE = replace(MODEL, context_length=160_000, caches=kv_pages(10_000))
QUESTION = {"role": "user", "content": "?"}
ANSWER = {"role": "assistant", "content": "done"}
PARAMS = SamplingParams()
THINKING = {"enable_thinking": True}
CONTINUING = {"continue_final_message": True, "add_generation_prompt": False}
SPELLED = "\0"  # In a test's output this splits a marker, which is then spelled in ordinary tokens.

NEXT = "<|end|><|start|>assistant"
ANALYSIS, PREAMBLE, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
TO_F = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
THOUGHT = "<|channel>thought\n"
Q = '<|"|>'


def tool(parameters=None, name="f", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def one_parameter(schema, **more):
    return [tool({"properties": {"a": schema}, "required": ["a"]}, **more)]


def chat(tools=(), choice="auto", messages=(QUESTION,), parallel=True, **kwargs):
    return Chat(list(messages), THINKING | kwargs, list(tools), choice, parallel)


def calling(*calls, **more):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    return {"role": "assistant", "tool_calls": [{"function": one} for one in functions], **more}


def result(content):
    return {"role": "tool", "content": content}


def gemma_call(body):
    return f"<|tool_call>call:{body}<tool_call|>"


TOOLS = [tool(), tool(name="g")]


class Model:
    def __init__(self, folder):
        self.inputs = InputProcessor(Checkpoint(folder), EngineConfig())
        self.tokenizer = self.inputs.tokenizer
        self.vocabulary = index_vocabulary(folder / "tokenizer.json", [IM_END])
        self.is_harmony = "<|end|>" in self.tokenizer.tag_ids

    def process(self, prompt, **params):
        return self.inputs.process(Generate("", prompt, SamplingParams(**params)), LARGE)

    def ids(self, text):
        return [token for part in text.split(SPELLED) for token in self.tokenizer.encode(part)]

    def output(self, steps, prompt, reason="stop", **params):
        """What a client gets if the model writes these lists of tokens."""
        request = GenerationRequest(Caller(b"", b""), Generate("", prompt, SamplingParams(**params)))
        (choice,) = request.prepare(self.inputs, LARGE)
        for progress in [*(Progress(0, tokens=step) for step in steps), Progress(0, finish_reason=reason)]:
            if not choice.finished:
                choice.advance(progress)
        events = [event for piece in request.unsent for event in piece.events]
        return CompletionOutput(0, "".join(piece.text for piece in request.unsent), [], events=events)

    def reads(self, text, prompt=None, reason="stop", **params):
        """The thought, the answer and the calls, which must be the same a token at a time and all at once."""
        ids = self.ids(text)
        outputs = [self.output(steps, prompt or chat(TOOLS), reason, **params) for steps in ([ids], [[i] for i in ids])]
        assert summary(outputs[0]) == summary(outputs[1]) and outputs[0].text == outputs[1].text
        assert text.replace(SPELLED, "").startswith(outputs[0].text)
        return summary(outputs[0])

    def writes(self, *calls):
        """The calls as the template spells them."""
        before = self.process(chat(TOOLS)).text
        text = self.process(chat(TOOLS, messages=[QUESTION, calling(*calls)])).text.removeprefix(before)
        return text.partition("<|call|>")[0].partition("<|tool_response>")[0]

    def matcher(self, prompt, **params):
        return LLMatcher(self.vocabulary, self.process(prompt, **params).task.grammar.lark, log_level=0)

    def allows(self, text, prompt, **params):
        matcher = self.matcher(prompt, **params)
        assert not matcher.is_error(), matcher.get_error()
        return all(map(matcher.consume_token, self.ids(text))) and matcher.is_accepting()

    def thinking(self, thought="hm"):
        return f"{ANALYSIS}{thought}{NEXT}" if self.is_harmony else f"{THOUGHT}{thought}\n<channel|>"

    def answering(self, text):
        return FINAL + text if self.is_harmony else text


def summary(output):
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in output.tool_calls]
    return output.reasoning, output.content, calls


@pytest.fixture(scope="module")
def model_of(tiny, tmp_path_factory):
    return cache(lambda template: Model(with_template(tiny, tmp_path_factory.mktemp("format"), template)))


@pytest.fixture(scope="module")
def harmony(model_of):
    return model_of(HARMONY)


@pytest.fixture(scope="module")
def gemma(model_of):
    return model_of(GEMMA)


@pytest.fixture(params=["our harmony", "our gemma", "openai-gpt-oss-120b", "google-gemma-4-31B-it"])
def model(request, model_of):
    if ours := {"our harmony": HARMONY, "our gemma": GEMMA}.get(request.param):
        return model_of(ours)
    return model_of(published(request.param))


def published(name):
    if not (path := PUBLISHED / f"{name}.jinja").exists():
        pytest.skip("needs the published templates")
    return path.read_text()


HARMONY_OUTPUTS = [
    (f"{ANALYSIS}hm\n{NEXT}{FINAL} yes\n<|return|>", ("hm\n", " yes\n", [])),
    (f'{ANALYSIS}hm{NEXT}{TO_F}{{"a":  "é<"}}<|call|>', ("hm", "", [("f", '{"a":  "é<"}')])),
    (' to=functions.g<|channel|>commentary json<|message|>{"a":1}', ("", "", [("g", '{"a":1}')])),
    ("<|channel|>analysis to=functions.f<|channel|>commentary code<|message|> {} }\n", ("", "", [("f", "{}")])),
    (f"{PREAMBLE}I will look.{NEXT}{TO_F}{{}}", ("", "I will look.", [("f", "{}")])),
    (f"{ANALYSIS}a{NEXT}{PREAMBLE}b{NEXT}{ANALYSIS}c{NEXT}{FINAL}d", ("a\n\nc", "b\n\nd", [])),
    (f"{ANALYSIS}{NEXT}{ANALYSIS}a{NEXT}{FINAL}", ("a", "", [])),
    (
        f"<|channel|>commentary to=assistant{ANALYSIS}a{NEXT}<|channel|>final <|constrain|>json<|message|>1",
        ("a", "1", []),
    ),
    (f"{ANALYSIS}a<|start|>assistant{PREAMBLE}b{FINAL}c<|message|>d", ("a", "b\n\ncd", [])),
    (f"{FINAL}<|{SPELLED}end|><|{SPELLED}channel|>analysis", ("", "<|end|><|channel|>analysis", [])),
    (f'{TO_F}{{"a": "<|{SPELLED}end|>\n"}}', ("", "", [("f", '{"a": "<|end|>\\n"}')])),
    ("No header.", ("", "No header.", [])),
    (f"<|channel|>analysis So.{NEXT}<|channel|>final Use {{a}}.", ("So.", "Use {a}.", [])),
    ('<|channel|>commentary to=functions.f json {"a":1}', ("", "", [("f", '{"a":1}')])),
    ("<|channel|>commentary to=functions.f a=1", ("", "", [("f", "a=1")])),
    ("<|channel|>analysis to=python code<|message|>print(1)", ("", "", [("python", "print(1)")])),
    (f"{TO_F}{NEXT}{TO_F}", ("", "", [("f", "{}"), ("f", "{}")])),
    (f'{TO_F}{{"a": "b{NEXT}{FINAL}c', ("", "c", [("f", '{"a": "b')])),
    (f'{TO_F}{{"a": 1}}, "b": 2}}', ("", "", [("f", '{"a": 1}, "b": 2}')])),
]
GEMMA_OUTPUTS = [
    (f"{THOUGHT}a\n\nb\n<channel|>yes\n<turn|>", ("a\n\nb", "yes\n", [])),
    (f"{THOUGHT}a {Q}b{Q}<channel|>yes{THOUGHT}<channel|><channel|>", ('a "b"', "yes", [])),
    (f"Sure.\n{gemma_call('f{}')}{gemma_call('g')}<|tool_response>", ("", "Sure.", [("f", "{}"), ("g", "{}")])),
    (f"{THOUGHT}a{gemma_call('other{}')}", ("a", "", [("other", "{}")])),
    (gemma_call(f'f{{a:{Q}"x",\n}}\\é{Q}}}'), ("", "", [("f", r'{"a": "\"x\",\n}\\é"}')])),
    (
        gemma_call("f{ a : [1,-2.5e3,true,None,[]] , b c:{d:False,},e:Oslo,'f':'007'}}"),
        ("", "", [("f", '{"a": [1, -2.5e3, true, null, []], "b c": {"d": false}, "e": "Oslo", "f": "007"}')]),
    ),
    (gemma_call(f'f{{"a" : "b\\"",{Q}c:{Q}:1}}'), ("", "", [("f", r'{"a": "b\"", "c:": 1}')])),
    (gemma_call(f'f{{a:{Q}<|{SPELLED}"|><|channel>{Q}}}'), ("", "", [("f", r'{"a": "<|\"|><|channel>"}')])),
    (f"<|{SPELLED}tool_call>call:f{{}}", ("", "<|tool_call>call:f{}", [])),
    (gemma_call(f"f(a={Q}b{Q})"), ("", 'call:f(a="b")', [])),
    (gemma_call(f"f{{a:{Q}b}}") + gemma_call("g{}"), ("", "", [("f", '{"a": "b}'), ("g", "{}")])),
    (gemma_call("f{a:Oslo, Norway}"), ("", "", [("f", '{"a": "Oslo", "Norway"')])),
    (gemma_call(f"f{{a:[{{b:1}}]}},c:{Q}x{Q}}}"), ("", "", [("f", '{"a": [{"b": 1}]},c:"x"}')])),
    (f"<|channel>{THOUGHT}<channel|>Hello", ("", "Hello", [])),
    (gemma_call("f{a:,b:1}"), ("", "", [("f", '{"a": ,b:1')])),
]


@pytest.mark.parametrize(("text", "expected"), HARMONY_OUTPUTS)
def test_what_gpt_oss_writes(harmony, text, expected):
    assert harmony.reads(text) == expected


@pytest.mark.parametrize(("text", "expected"), GEMMA_OUTPUTS)
def test_what_gemma_writes(gemma, text, expected):
    assert gemma.reads(text) == expected


def parse(model, pieces, reason):
    """This takes the parser's own text, in which a marker is one character."""
    parser = model.tokenizer.template.parser(chat(TOOLS), "", False)
    events = [event for piece in pieces[:-1] for event in parser.push(piece, None)] + parser.push(pieces[-1], reason)
    assert all(event.name if isinstance(event, CallStart) else event.text for event in events[:-1])
    parsed = summary(CompletionOutput(0, "", [], events=events))
    json.dumps(parsed, ensure_ascii=False).encode()  # A mark that had leaked could not be encoded.
    return parsed, events[-1]


def marked(model, text):
    for mark, spelling in model.tokenizer.template.format.marks.items():
        text = text.replace(spelling, mark)
    return text.replace(SPELLED, "")


def test_no_cut_of_the_stream_changes_the_events_wherever_it_ends(harmony, gemma):
    for model, outputs in [(harmony, HARMONY_OUTPUTS), (gemma, GEMMA_OUTPUTS)]:
        for text in (marked(model, text) for text, _ in outputs):
            whole = parse(model, [text], "stop")
            for cut in range(len(text)):
                assert parse(model, [text[:cut], text[cut:]], "stop") == whole
                assert parse(model, [*text[:cut], ""], "length") == parse(model, [text[:cut]], "length")


WORDS = [*HARMONY_TOKENS[:5], *GEMMA_TOKENS[2:7], *'{}[]:," \na\\', "assistant", "analysis", "final", "thought\n"]
WORDS += [" to=functions.f", "to=", "<|tool_call>call:f{", TO_F]


@settings(max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(WORDS), max_size=14), st.sampled_from(["stop", "length"]))
def test_any_output_parses_the_same_in_pieces_and_no_marker_leaks(harmony, gemma, words, reason):
    for model in (harmony, gemma):
        text = marked(model, "".join(words))
        assert parse(model, [*text, ""], reason) == parse(model, [text], reason)
        finder = model.tokenizer.template.format.answer_finder(chat(TOOLS), "")
        parts = [part for letter in text for part in finder.split(letter, False)] + finder.split("", True)
        assert "".join(part for part, _ in parts) == text


def test_a_limit_gives_the_call_so_far_and_never_half_a_name(harmony, gemma):
    assert harmony.reads(f'{TO_F}{{"a": "cu', reason="length")[2] == [("f", '{"a": "cu')]
    assert gemma.reads(f"<|tool_call>call:f{{a:{Q}cu", reason="length")[2] == [("f", '{"a": "cu')]
    assert harmony.reads(TO_F, reason="length")[2] == [("f", "")]
    assert harmony.reads("<|channel|>commentary to=functions.wea", reason="length") == ("", "", [])
    assert harmony.reads("<|channel|>final " + "word " * 50, reason="length")[1] == "word " * 50


def test_the_finish_is_tool_calls_only_after_a_whole_call(model):
    text = marked(model, model.writes(("f", {"a": "b"})))
    assert parse(model, [text], "stop")[1].reason == "tool_calls"
    assert parse(model, [text[:-3]], "stop")[1].reason == "stop"


def test_a_call_that_nobody_can_make_is_shown_as_text(harmony, gemma):
    assert harmony.reads(f"{PREAMBLE}So.{NEXT}{TO_F}{{}}", chat()) == ("", "So.\n\nto=functions.f {}", [])
    assert gemma.reads(gemma_call(f"f{{a:{Q}b{Q}}}"), chat()) == ("", 'call:f{a:"b"}', [])


@pytest.mark.parametrize("stop", ["a", "<", '"', "\n", "final", "no!"])
def test_stop_strings_apply_only_to_the_answers_text(model, stop):
    thought = model.thinking(f"1{stop}2")
    assert model.reads(thought + model.answering(f"yes{stop}more"), stop=stop) == (f"1{stop}2", "yes", [])
    before = f"{PREAMBLE}no{NEXT}" if model.is_harmony else "no"
    _, content, [(_, arguments)] = model.reads(before + model.writes(("f", {"a": stop})), stop=stop)
    assert (content, json.loads(arguments)) == ("no", {"a": stop})


def test_a_plain_prompts_output_has_the_markers_spelled_out(model):
    text = model.thinking() + model.answering("yes")
    assert model.output([model.ids(text)], "hello").text == text


def test_the_formats_own_tokens_end_a_chat_and_the_end_of_a_message_does_not(harmony, gemma):
    for model, expected in [(harmony, "<|call|><|return|>"), (gemma, "<turn|><|tool_response>")]:
        assert {one for one in model.process(chat()).sampling.stop_ids if one > IM_END} == set(model.ids(expected))


def test_a_clients_text_is_never_a_marker(model):
    def specials(text):
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            calling(("f", {text: text}), content=text, reasoning=text),
            result(text),
        ]
        tokenized = model.process(chat([tool(description=text)], messages=messages))
        return [token for token in tokenized.ids if token in model.tokenizer.added_ids.values()], tokenized.last_turn

    assert specials("".join(HARMONY_TOKENS + GEMMA_TOKENS) + FINAL + THOUGHT) == specials("plain")


def test_each_turn_of_a_tool_loop_extends_the_last_by_what_the_model_wrote(model):
    messages = [QUESTION]
    for turn in range(3):
        preamble = (f"{PREAMBLE}Next.{NEXT}" if model.is_harmony else "Next.") * (turn == 1)
        written = model.thinking(f"step {turn}") + preamble + model.writes(("f", {"a": [turn, "é"], "b": None}))
        before = model.process(chat(TOOLS, messages=messages)).ids.tolist() + model.ids(written)
        output = model.output([model.ids(written)], chat(TOOLS, messages=messages))
        said = {"content": output.content, "reasoning": output.reasoning, "tool_calls": output.tool_calls}
        messages += [{"role": "assistant", **said}, result("seven")]
        after = model.process(chat(TOOLS, messages=messages))
        assert after.ids.tolist()[: len(before)] == before
        assert after.text.endswith(("<|start|>assistant", f"response:f{{value:{Q}seven{Q}}}<tool_response|>"))


def test_no_call_no_result_and_no_late_system_message_is_lost(model):
    calls = calling(("call_a", {}), ("call_b", {}))
    late = {"role": "system", "content": "note_c"}
    text = model.process(chat(TOOLS, messages=[QUESTION, calls, result("result_a"), result("result_b"), late])).text
    assert all(word in text for word in ("call_a", "call_b", "result_a", "result_b", "note_c"))
    assert text.rindex("call_a") < text.index("result_a") < text.rindex("call_b") < text.index("result_b")


def test_gemma_is_shown_results_that_have_no_call_and_calls_that_have_no_result(gemma):
    messages = [result("one"), calling(("f", {})), result("two"), result("three"), calling(("g", {}))]
    text = gemma.process(chat(TOOLS, messages=messages)).text
    assert "<|turn>user\none" in text and f"f{{value:{Q}three" in text and f"g{{value:{Q}[This call has no" in text


def test_tools_that_gpt_osss_template_would_fail_on_are_shown(model):
    properties = {"a": {"enum": [1, 2], "default": 1}, "b": {"enum": ["x"], "default": "x"}, "c": {}}
    text = model.process(chat([tool({"properties": properties}), tool(name="g", description=None)])).text
    assert not model.is_harmony or ("default: 1" in text and "default: x" in text)


def test_a_result_that_has_no_call_is_the_users_text(model):
    def prompt(role):
        first, second = ({"role": role, "content": text} for text in ("one", "two"))
        return model.process(chat(TOOLS, messages=[first, first, ANSWER, second])).text

    assert prompt("tool") == prompt("user")


def test_text_before_a_call_stays_there_once_an_answer_follows(model):
    messages = [QUESTION, calling(("f", {}), content="THE PLAN", reasoning="hm"), result("one"), ANSWER, QUESTION]
    text = model.process(chat(TOOLS, messages=messages)).text
    plan = f"{PREAMBLE}THE PLAN{NEXT}" if model.is_harmony else "THE PLAN"
    assert plan + model.writes(("f", {})) in text and text.count("THE PLAN") == 1
    assert not model.is_harmony or "<|call|><|start|>functions.f to=assistant" in text


@pytest.mark.parametrize("template", [GEMMA, EARLY_GEMMA, None], ids=["ours", "early", "published"])
def test_all_that_gemma_is_shown_is_inside_one_turn(model_of, template):
    model = model_of(template or published("google-gemma-4-31B-it"))
    steps = [[QUESTION], [ANSWER], [{"role": "system", "content": "note"}], [calling(("f", {})), result("one")]]
    turn = r"<\|turn>(system|user|model)\n((?!<\|turn>|<turn\|>).)*"
    for first, second, third in product(steps, repeat=3):
        text = model.process(chat(TOOLS, messages=[QUESTION, *first, *second, *third])).text
        assert re.fullmatch(rf"({turn}<turn\|>\n)*(?=<\|turn>model){turn}", text, re.DOTALL), text
        assert "<tool_response|><turn|>\n<|turn>model" not in text


def declared(model, parameters):
    return model.process(chat([tool(parameters, description="Does.")])).text


def test_a_parameter_is_shown_in_its_place_even_if_it_is_named_like_a_keyword(model):
    names = ["description", "description2", "nullable", "properties", "required", "type", "type_"]
    properties = {name: {"type": "string", "description": f"about {name}."} for name in names}
    text = declared(model, {"properties": properties})
    assert re.findall(r"about (\w+)\.", text) == names
    assert all(re.search(rf"\b{name}(:{{|\??: string)", text) for name in names)
    nested = {"type": "array", "items": {"type": "object", "properties": properties}}
    assert re.findall(r"about (\w+)\.", declared(model, {"properties": {"a": nested}})) == names


COLOUR = {"type": "string", "enum": ["red", "green"]}


@pytest.mark.parametrize(
    ("rich", "plain"),
    [
        ({"anyOf": [COLOUR, {"type": "null"}]}, COLOUR | {"nullable": True}),
        ({"type": ["string", "null"], "enum": ["red", "green", None]}, COLOUR | {"nullable": True}),
        ({"oneOf": [{"$ref": "#/$defs/Colour"}, {"type": "null"}]}, COLOUR | {"nullable": True}),
        ({"allOf": [{"$ref": "#/$defs/Colour"}], "description": "Which."}, COLOUR | {"description": "Which."}),
        ({"enum": ["red", "green"], "title": "Colour"}, COLOUR),
        (COLOUR | {"type": ["string"]}, COLOUR),
    ],
)
def test_a_rich_schema_is_shown_as_the_plain_one_that_means_the_same(model, rich, plain):
    text = declared(model, {"properties": {"a": rich}, "$defs": {"Colour": COLOUR}})
    assert text == declared(model, {"properties": {"a": plain}}) and "green" in text


@pytest.mark.parametrize(
    "unshown",
    [
        {"additionalProperties": {"type": "integer"}, "propertyNames": {"pattern": "^a"}},
        {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"$ref": "elsewhere.json"},
    ],
)
def test_what_a_template_cannot_show_follows_the_description_as_json(model, unshown):
    text = declared(model, {"properties": {"a": {"type": "object", "description": "Counts.", **unshown}}})
    assert f"Counts. {json.dumps(unshown)}" in text and not re.search(r"(additionalProperties|propertyNames):", text)
    assert f"Does. {json.dumps(unshown)}" in declared(model, unshown)


def test_nested_schemas_and_unions_are_shown_and_plain_ones_get_no_json(model):
    edit = {"type": "object", "properties": {"old_text": {"type": "string", "description": "To go."}, "free": True}}
    for schema in (edit, {"type": "array", "items": edit}):
        assert re.search(r"old_text.*To go\.", declared(model, {"properties": {"a": schema}}), re.DOTALL)
    text = declared(model, {"properties": {"a": {"type": ["string", "boolean"]}, "b": False}})
    assert "boolean" in text and '{"not": {}}' in text and (model.is_harmony or "['" not in text)
    words = {"type": "array", "items": {"type": "string"}}
    plain = {"a": words, "b": {"type": "object", "properties": {"c": COLOUR}, "required": ["c"]}}
    assert '{"' not in declared(model, {"properties": plain, "additionalProperties": False, "$schema": "any"})


def test_references_are_written_out_only_so_far(model):
    def chain(length, keys):
        refer = [{"$ref": f"#/$defs/d{index % length}"} for index in range(length + 1)]
        levels = {f"d{index}": {"properties": dict.fromkeys(keys, refer[index + 1])} for index in range(length)}
        return {"properties": {"a": refer[0]}, "$defs": levels}

    for parameters in (chain(1, "x"), chain(25, "xy")):
        text = declared(model, parameters)
        assert json.dumps(parameters["$defs"]) in text and len(text) < 100_000
    with pytest.raises(InvalidRequestError, match="nested too deeply"):
        declared(model, chain(2000, "x"))


def test_a_chat_of_hundreds_of_messages_is_rendered(model):
    messages = [QUESTION, *[calling(("f", {})), result("seven")] * 200]
    assert model.process(chat(TOOLS, messages=messages)).text.count("seven") == 200


@pytest.mark.parametrize("lookup", ["other.role", "other['role']"])
def test_a_template_that_takes_too_many_steps_is_stopped(model_of, monkeypatch, lookup):
    monkeypatch.setattr(step_limit, "MAX_STEPS", 1000)
    model = model_of("{% for m in messages %}{% for other in messages %}{{ " + lookup + " }}{% endfor %}{% endfor %}")
    with pytest.raises(InvalidRequestError, match="more than 1,000 steps; send fewer messages"):
        model.process(chat(messages=[QUESTION] * 20_000))
    assert model.process(chat(messages=[QUESTION] * 30)).text == "user" * 900


@pytest.mark.parametrize("thinks", [True, False])
def test_the_cache_is_told_where_the_instructions_and_the_last_turn_end(model, thinks):
    windowed = replace(LARGE, caches=[replace(spec, kind="window") for spec in LARGE.caches])
    messages = [{"role": "system", "content": "Be brief."}, QUESTION, ANSWER, {"role": "user", "content": "last"}]
    call = Generate("", chat(TOOLS if model.is_harmony else [], "auto", messages, enable_thinking=thinks), PARAMS)
    request = model.inputs.process(call, windowed)
    first, last = (model.tokenizer.decode(list(request.ids[:end])) for end in request.task.turn_ends)
    assert first == re.split(r"<\|start\|>user|\n<\|turn>user", request.text)[0]
    assert last.endswith(("last<|end|>", "last<turn|>"))
    assert model.inputs.process(Generate("", "No turns.", PARAMS), windowed).task.turn_ends == ()


def test_gemma_may_call_from_a_thought_that_it_leaves_open(gemma, model_of):
    opened = model_of(GEMMA + "{{ %r }}" % THOUGHT)  # noqa: UP031
    for choice in ("required", "auto"):
        prompt = chat(one_parameter({"type": "integer"}, strict=True), choice)
        for model, thought in [(gemma, f"{THOUGHT}hm"), (opened, "hm")]:
            assert model.allows(thought + gemma_call("f{a:1}") * 2, prompt)
            assert not model.allows(thought + gemma_call("f{a:true}"), prompt)
            assert not model.allows(thought, prompt)


@pytest.mark.parametrize(("given", "known"), [("minimal", "low"), ("medium", "medium"), ("max", "high")])
def test_gpt_oss_gets_an_effort_that_it_knows(harmony, given, known):
    assert f"Reasoning: {known}<" in harmony.process(chat(reasoning_effort=given)).text


def test_with_thinking_off_gpt_oss_starts_at_its_answer_and_the_next_turn_repeats_that(harmony):
    first = harmony.process(chat(enable_thinking=False)).text
    assert "Reasoning: low" in first and first == harmony.process(chat(), thinking_budget=0).text
    later = chat(messages=[QUESTION, {"role": "assistant", "content": "yes"}, QUESTION], enable_thinking=False)
    assert harmony.process(later).text.startswith(first + "yes<|end|>")
    assert harmony.process(chat(TOOLS, enable_thinking=False)).text.endswith(ANALYSIS + NEXT)


def test_with_thinking_off_or_an_answer_begun_the_output_is_the_answer(model):
    begun = [QUESTION, {"role": "assistant", "content": "So"}]
    for prompt in (chat(enable_thinking=False), chat(messages=begun, enable_thinking=False, **CONTINUING)):
        assert model.reads(" yes", prompt) == ("", " yes", [])
        assert model.allows("yes", prompt, regex="yes")
        assert not model.allows(model.thinking() + model.answering("yes"), prompt, regex="yes")
    forced = chat(TOOLS, "required", begun, **CONTINUING)
    assert model.allows(NEXT * model.is_harmony + model.writes(("f", {})), forced)


def test_a_prompt_may_open_the_thought(model_of):
    for template, opening in [(HARMONY, ANALYSIS), (GEMMA, THOUGHT)]:
        model = model_of(template + "{{ %r }}" % opening)  # noqa: UP031
        text = (model.thinking() + model.answering("yes")).removeprefix(opening)
        assert model.reads(text) == ("hm", "yes", []) and model.allows(text, chat(), regex="yes")
        assert model.process(chat(), thinking_budget=5).task.thinking_budget.is_open


def test_a_constraint_applies_to_the_answer_after_an_optional_thought(model):
    for params in ({"regex": "[0-9]+"}, {"json_schema": {"type": "integer"}}, {"grammar": 'root ::= "12"'}):
        for thought in ("", model.thinking(f"<|{SPELLED}end|> or <channel{SPELLED}|>")):
            assert model.allows(thought + model.answering("12"), chat(), **params)
            assert not model.allows(thought + model.answering("no"), chat(), **params)
        assert model.allows("12", "A plain prompt: ", **params)


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_at_the_cap_the_thought_is_closed_in_a_way_that_the_grammar_allows(model, tools):
    prompt = chat(tools, "required" if tools else "auto")
    params = {"json_schema": {"type": "integer"}, "thinking_budget": 5}
    thought = Thought(model.process(prompt, **params).task.thinking_budget, model.vocabulary.decode_bytes)
    written = model.ids(ANALYSIS if model.is_harmony else THOUGHT)
    for token in written:
        thought.append(token)
    while thought.unforced:
        written.append(thought.forced_token or model.ids("x")[0])
        thought.append(written[-1])
    text = model.tokenizer.decode(written) + (model.writes(("f", {})) if tools else "7")
    expected = "x" * (5 if model.is_harmony else 4)
    assert model.allows(text, prompt, **params)
    assert model.reads(text, prompt) == ((expected, "", [("f", "{}")]) if tools else (expected, "7", []))


# A schema, the values that it allows, and one that it does not.
VALUES = [
    ({"type": "string"}, ["90210", "", "None", ' a\n"東\\}'], 1),
    ({"type": ["integer", "null"]}, [None, -7], 1.5),
    ({"type": "number", "minimum": 1}, [1, 1.5], 0),
    ({"anyOf": [{"type": "boolean"}, {"type": "number"}]}, [True, 1e-7], "true"),
    ({"enum": ["", "b", None]}, ["", "b", None], "c"),
    ({"type": "string", "enum": ["b", None]}, [], None),
    ({"const": 12}, [12], 1),
    ({"type": "array", "items": {"type": "string"}, "minItems": 2, "maxItems": 3}, [["a", "b"], ["a"] * 3], ["a"]),
    ({"type": "array", "maxItems": 1}, [[], [{"k": ["v"]}]], [1, 2]),
    ({"type": "array", "items": False, "maxItems": 0}, [[]], [1]),
    ({"type": "array", "items": {"$ref": "#"}}, [[{"a": [{"a": []}]}]], [{}]),
    ({"type": "object", "additionalProperties": {"type": "integer"}}, [{}, {"j": 1, "k": 2}], {"k": "v"}),
    ({"type": "object", "additionalProperties": False}, [{}], {"k": 1}),
    (
        {"type": "object", "properties": {"a": {}, "B": True, "c": {}}, "additionalProperties": False},
        [{}, {"B": 1}, {"a": "x", "c": [None]}, {"a": 1, "B": 2, "c": 3}],
        {"d": 1},
    ),
    ({"type": "object", "properties": {"a": {}, "b": {}, "c": {}}, "required": ["b"]}, [{"b": 1, "c": 2}], {"a": 1}),
]


def test_what_a_template_writes_is_parsed_and_can_be_forced(model):
    for schema, values, wrong in VALUES:
        prompt = chat(one_parameter(schema, strict=True), "required")
        for value in values:
            written = model.writes(("f", {"a": value}))
            [(_, arguments)] = model.reads(written)[2]
            assert json.loads(arguments) == {"a": value} and model.allows(model.thinking() + written, prompt), written
        assert not model.allows(model.writes(("f", {"a": wrong})), prompt)


@pytest.mark.parametrize("tools", [5, "f", [{"name": "f"}], [tool("none")], [tool()] * 257])
def test_tools_among_the_templates_variables_are_checked_too(harmony, gemma, tools):
    for model in (harmony, gemma):
        with pytest.raises(InvalidRequestError, match="tools"):
            model.process(Chat([QUESTION], {"tools": tools}))
        assert model.process(Chat([QUESTION], {"tools": TOOLS})).text == model.process(Chat([QUESTION], {}, TOOLS)).text


class Arguments(Strict):
    code: str | None = Field(pattern="^[0-9]{5}$")
    text: str = Field(alias="a key: odd")
    flag: bool = False
    points: list[Point] = Field(max_length=2)
    point: Point | None = None


def test_whatever_is_forced_parses_to_valid_arguments(harmony, gemma):
    prompt = chat([tool(Arguments.model_json_schema(), strict=True)], "required", parallel=False)
    for model in (harmony, gemma):
        closers = {*model.tokenizer.marks, *(model.ids(letter)[0] for letter in '"]},')}
        for chance in map(random.Random, range(8)):
            matcher = model.matcher(prompt)
            written = []
            while not matcher.is_accepting():
                allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
                closing = [token for token in allowed if token in closers]
                written.append(chance.choice(closing if closing and chance.random() < 0.3 else allowed))
                assert matcher.consume_token(written[-1]) and len(written) < 3000
            _, content, [(name, arguments)] = summary(model.output([written], prompt))
            assert (content, name) == ("", "f") and Arguments.model_validate_json(arguments)


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": {}}, "additionalProperties": True},
        {"properties": {"a": {}, "b": False}},
        {"properties": {"a": {}, "b": {"allOf": [{"$ref": "#"}]}}},
        {"properties": {"a": {}} | {f"p{index}": {} for index in range(200)}},
        {"properties": {"a": {}, "b": {"anyOf": [{"type": "integer", "minimum": index} for index in range(600)]}}},
    ],
    ids=["open", "false", "a reference inside", "many", "large"],
)
def test_a_schema_that_does_not_fit_gemmas_notation_is_forced_as_json(gemma, parameters):
    prompt = chat([tool(parameters)], "required")
    text = gemma_call('f{"a": "b"}')
    assert gemma.allows(text, prompt) and gemma.reads(text, prompt) == ("", "", [("f", '{"a": "b"}')])


def test_what_cannot_be_forced_is_refused(model):
    with pytest.raises(InvalidRequestError, match="the parameters of 'f' cannot be enforced"):
        model.process(chat(one_parameter({"type": "array", "uniqueItems": True}, strict=True), "required"))
    with pytest.raises(InvalidRequestError, match="cannot write the tool's name 'a b'"):
        model.process(chat([tool(name="a b")], "required"))


def test_tool_choice_is_enforced(model):
    f, g, answer = model.writes(("f", {})), model.writes(("g", {})), model.answering("1")
    only_g = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    for choice, allowed in [("required", [f, g]), (TOOLS[0], [f]), ("none", [answer]), (only_g, [g, answer])]:
        assert [one for one in (f, g, answer) if model.allows(model.thinking() + one, chat(TOOLS, choice))] == allowed
    assert all(model.allows(one, chat(TOOLS), json_schema={"type": "integer"}) for one in (f, answer))
    assert not model.allows(model.answering("no"), chat(TOOLS), json_schema={"type": "integer"})


def test_gpt_oss_may_name_the_function_after_the_channel_and_gemma_may_make_several_calls(harmony, gemma):
    assert harmony.allows(TO_F + "{}", chat(TOOLS, "required"))
    both = gemma.writes(("f", {}), ("g", {}))
    assert gemma.allows(both, chat(TOOLS, "required")) and not gemma.allows(
        both, chat(TOOLS, "required", parallel=False)
    )
    assert gemma.reads(both, chat(TOOLS, parallel=False))[2] == [("f", "{}")]


def test_under_auto_a_call_to_a_strict_function_keeps_to_its_schema_and_all_else_is_free(model):
    prompt = chat([*one_parameter({"type": "integer"}, strict=True), tool(name="free")])
    before = f"{PREAMBLE}So.{NEXT}" if model.is_harmony else "So."
    for call in [("f", {"a": 1}), ("free", {"b": "c"}), ("fx", {"b": ["c"]})]:
        assert model.allows(model.thinking() + before + model.writes(call), prompt)
    assert model.allows(model.answering("Any <text>."), prompt)
    assert not model.allows(model.writes(("f", {"a": "x"})), prompt)


def test_the_format_is_the_templates_even_if_the_tokenizer_has_anothers_tokens(model_of):
    model = model_of("{# <|start|> #}{{ messages[0].content }}")
    assert isinstance(model.tokenizer.template.format, TaggedFormat)


def test_gemma_3_gets_our_own_prompt_for_tools_with_roles_that_alternate(model_of):
    model = model_of(GEMMA_3)
    system = {"role": "system", "content": "Be brief."}
    messages = [system, QUESTION, calling(("f", {}), ("g", {})), result("one"), result("two"), system, QUESTION]
    _, question, called, results, _ = model.process(chat(TOOLS, messages=messages)).text.split("<start_of_turn>")
    assert question.startswith("user\nBe brief.\n\nYou have access") and "one" in results and "Be brief." in results
    written = called.removeprefix("model\n").removesuffix("<end_of_turn>\n")
    assert model.reads(written)[2] == [("f", "{}"), ("g", "{}")] and model.allows(written, chat(TOOLS, "required"))
