import json
import re
from functools import cache

import pytest

from support.chat_templates import templates
from support.checkpoints import QWEN_TOKENIZER, TINY, copy_checkpoint, make_tokenizer
from vsgl import InvalidRequestError, ModelLoadError, SamplingParams
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.calls import Chat
from vsgl.protocol.messages import Grammar
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.chat.template import ChatTemplate
from vsgl.tokenizer_proc.inputs.grammar import write_grammar
from vsgl.tokenizer_proc.inputs.processor import InputProcessor
from vsgl.tokenizer_proc.special_tokens import unescape
from vsgl.tokenizer_proc.tokenizer import Tokenizer
from vsgl.worker_proc.grammar import Grammars

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "integer"}}}}}]
QUESTION = {"role": "user", "content": "?"}


def say(role, content):
    return {"role": role, "content": content}


@cache
def template_of(text):
    wrapper = make_tokenizer()
    wrapper.chat_template = text
    return ChatTemplate(wrapper)


def render(text, *args, **kwargs):
    return unescape(template_of(text).render(Chat(*args, **kwargs)))


def history(arguments):
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}]
    return [QUESTION, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "seven"}]


def test_a_template_that_ignores_tools_still_shows_them_with_calls_and_results():
    text = ChatTemplate(make_tokenizer()).render(
        Chat([{"role": "system", "content": "Be brief."}, *history("{}")], {}, TOOLS)
    )
    system, _, called, result, _ = text.split("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\nBe brief.\n") and '"type": "integer"' in system
    assert called == '<|im_start|>assistant\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    assert result == "<|im_start|>user\n<tool_response>\nseven\n</tool_response>"


def test_earlier_calls_are_shown_when_no_tool_is_offered():
    text = ChatTemplate(make_tokenizer()).render(Chat(history({"a": 1})))
    assert "system" not in text and '{"name": "f", "arguments": {"a": 1}}' in text


def test_a_template_that_needs_arguments_as_objects_gets_them():
    wrapper = make_tokenizer()
    wrapper.chat_template = (
        "{{ tools[0].function.name }}:{% for m in messages %}{% for c in m.tool_calls %}"
        "{% for key, value in c.function.arguments | items %}{{ key }}={{ value }}{% endfor %}{% endfor %}{% endfor %}"
    )
    for arguments in ('{"a": 1}', {"a": 1}):
        assert ChatTemplate(wrapper).render(Chat(history(arguments), tools=TOOLS)) == "f:a=1"
    with pytest.raises(InvalidRequestError, match="limit of 250,000"):
        ChatTemplate(wrapper).render(Chat(history(json.dumps({"a": [{}] * 300_000})), tools=TOOLS))


def test_results_in_a_row_are_one_user_message_where_the_template_ignores_tools():
    text = ChatTemplate(make_tokenizer()).render(Chat([*history("{}"), {"role": "tool", "content": "eight"}]))
    assert "seven\n</tool_response>\n<tool_response>\neight" in text
    assert ChatTemplate(make_tokenizer()).tool_format == "hermes"


@templates()
def test_an_earlier_call_whose_arguments_are_no_object_still_renders(text, tool_format):
    assert "cut of" in render(text, history('{"a": "cut of'), tools=TOOLS)
    for arguments in ("{", "[1]", "null", "no JSON", r'{"a": "\ud83d"}', "[" * 5000):
        assert b"seven" in render(text, history(arguments), tools=TOOLS).encode()
    assert "no JSON" in render(text, history("no JSON"), tools=TOOLS)
    assert re.search(r"one(\n|\\n)two", render(text, history('{"a": "one\ntwo"}'), tools=TOOLS))


@templates()
@pytest.mark.parametrize("ids", [("b", "a"), (None, None)], ids=["by id", "by position"])
def test_a_history_with_several_calls_in_a_message_renders(text, tool_format, ids):
    calls = [{"id": name, "function": {"name": f"call_{name}", "arguments": "{}"}} for name in "ab"]
    results = [
        {"role": "tool", "tool_call_id": given, "content": f"result_{given or name}"}
        for given, name in zip(ids, "ab", strict=True)
    ]
    prompt = render(text, [QUESTION, {"role": "assistant", "tool_calls": calls}, *results, QUESTION], tools=TOOLS)
    order = re.findall(r"(?:call|result)_[ab]\b", prompt)
    if tool_format == "llama":
        assert order == ["call_a", "result_a", "call_b", "result_b"]
    else:
        assert order == ["call_a", "call_b", "result_a", "result_b"]


@templates()
def test_each_turn_of_an_agent_extends_the_last_despite_late_system_messages(text, tool_format):
    messages = [say("system", "one"), say("developer", "two"), QUESTION]
    before = ""
    for turn in range(3):
        _, called, result = history("{}")
        messages += [called | {"reasoning": f"thought {turn}"}, result, say("developer", f"note {turn}")]
        prompt = render(text, messages, {"add_generation_prompt": False}, TOOLS)
        assert prompt.startswith(before) and re.search(
            rf"(system|user)(<\S+>)?\s+note {turn}<\|", prompt[len(before) :]
        )
        assert ("thought 0" in prompt) == ("reasoning_content" in text)
        before = prompt
    assert re.search(
        r"one(\n\n|\W+im_end.*system\n|\W+eot_id.*system\S+\s+|\n\n# Tools.*system\n)two", prompt, re.DOTALL
    )


def test_a_late_system_message_joins_the_users_where_roles_must_alternate():
    text = (
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}"
        "{% endif %}[{{ m.content }}]{% endfor %}"
    )
    messages = [say("user", "a"), say("system", "b"), say("assistant", "c"), say("system", "d"), say("user", "e")]
    assert render(text, messages) == "[a\n\nb][c][d\n\ne]"


def test_system_messages_that_a_template_would_drop_or_move_are_kept_in_place():
    text = (
        "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}"
        "{% for m in messages if m.role != 'system' %}[{{ m.role }} {{ m.content }}]{% endfor %}"
    )
    messages = [say("system", "a"), say("system", "b"), say("assistant", "c"), say("system", "d")]
    assert render(text, messages) == "a\n\nb[assistant c][user d]"


def test_a_refusal_is_the_assistants_text():
    parts = say("assistant", [{"type": "refusal", "refusal": "No."}])
    for refusal in (parts, say("assistant", None) | {"refusal": "No."}):
        assert render("{{ messages[1].content }}", [QUESTION, refusal]) == "No."


@pytest.mark.parametrize(
    ("known", "nearest"),
    [
        ("low medium xhigh", {"minimal": "low", "low": "low", "medium": "medium", "high": "xhigh", "max": "xhigh"}),
        ("minimal high", {"none": "minimal", "low": "minimal", "medium": "high", "xhigh": "high"}),
        ("", {"high": ""}),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows_in_its_direction(known, nearest):
    text = (
        f"{{% if reasoning_effort is defined and reasoning_effort not in {known.split()} %}}"
        "{{ raise_exception('no') }}{% endif %}{{ reasoning_effort }}:{{ enable_thinking }}"
    )
    for effort, expected in nearest.items():
        assert render(text, [QUESTION], {"reasoning_effort": effort, "enable_thinking": True}) == f"{expected}:True"
    with pytest.raises(InvalidRequestError, match="refused these messages: no"):
        render(text, [QUESTION], {"reasoning_effort": "banana"})


@templates()
def test_a_history_with_no_question_renders(text, tool_format):
    _, called, result = history("{}")
    demanding = "{{ raise_exception('no') if 'user' not in messages | map(attribute='role') else '' }}" + text
    for messages in ([say("system", "seven")], [called, result], [say("system", "one"), say("assistant", "seven")]):
        assert "seven" in render(demanding, messages, tools=TOOLS)


def test_a_system_message_that_a_template_drops_is_the_users():
    text = "{% for m in messages if m.role != 'system' %}[{{ m.role }} {{ m.content }}]{% endfor %}"
    assert render(text, [say("system", "a"), QUESTION]) == "[user a][user ?]"


def test_a_result_is_shown_even_without_its_call_where_the_template_ignores_tools():
    text = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
    assert "seven" in render(text, [QUESTION, say("tool", "seven")])


@templates()
def test_neither_tool_choice_nor_a_deferred_tool_changes_the_prompt(text, tool_format):
    deferred = [{"type": "function", "function": {"name": f"g{n}"}, "defer_loading": True} for n in range(300)]
    usual = render(text, history("{}"), tools=TOOLS)
    assert render(text, history("{}"), tools=TOOLS, tool_choice="none") == usual
    assert render(text, history("{}"), tools=[*deferred, *TOOLS]) == usual
    assert "g0" in render(text, [QUESTION], tools=deferred[:1])  # With no other tool, nothing could find it.


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("chatml", "does not render the user's message"),
        ("<html><body>Sign in</body></html>", "does not render the user's message"),
        ("\n{% if %}", "Expected an expression"),
        ("{{ 1 | odd }}", "odd"),
    ],
)
def test_a_template_that_would_lose_the_users_words_is_refused_at_the_start(tiny, tmp_path, text, problem):
    (copy_checkpoint(tiny, tmp_path) / "chat_template.jinja").write_text(text)
    with pytest.raises(ModelLoadError, match=f"--chat-template mine is not a Jinja chat template: .*{problem}"):
        InputProcessor(Checkpoint(tmp_path), EngineConfig(chat_template="mine"))


def test_a_template_may_demand_a_system_message_and_tools():
    template_of("{{ messages[1].content + tools[0].function.name }}").check("it")


@pytest.mark.skipif(not QWEN_TOKENIZER.exists(), reason="needs Qwen3's tokenizer")
def test_a_forced_call_takes_the_tokens_that_the_real_template_writes(tmp_path):
    qwen, chat = Tokenizer(Checkpoint(QWEN_TOKENIZER)), Chat([QUESTION], tools=TOOLS, tool_choice="required")
    prompt, turn = qwen.template.render(chat), history('{"a": 12}')[1] | {"reasoning": "Hm."}
    whole = qwen.template.render(Chat([QUESTION, turn], {"add_generation_prompt": False}, TOOLS))
    tokens = qwen.encode(whole.removeprefix(prompt).rstrip())
    grammar = Grammar(write_grammar(SamplingParams(), chat, prompt, qwen), (151643, 151645))
    config = TINY | {"vocab_size": 151936, "eos_token_id": 151643}
    (copy_checkpoint(QWEN_TOKENIZER, tmp_path) / "config.json").write_text(json.dumps(config))
    matcher = Grammars(Checkpoint(tmp_path)).follow(grammar, [])
    for token in tokens:
        allowed = matcher.mask.result()
        assert allowed[token] and allowed[qwen.eos_id] == (token == qwen.eos_id)
        matcher.advance([token])
