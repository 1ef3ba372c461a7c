import json

import pytest

from support.checkpoints import QWEN_TOKENIZER, TINY, copy_checkpoint, make_tokenizer
from vsgl import InvalidRequestError, SamplingParams
from vsgl.protocol.calls import Chat
from vsgl.protocol.messages import Grammar
from vsgl.runtime.checkpoint import Checkpoint
from vsgl.tokenizer_proc.chat.template import ChatTemplate
from vsgl.tokenizer_proc.grammar import write_grammar
from vsgl.tokenizer_proc.tokenizer import Tokenizer
from vsgl.worker_proc.grammar import Grammars

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "integer"}}}}}]
QUESTION = {"role": "user", "content": "?"}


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
    with pytest.raises(InvalidRequestError, match="arguments of a call of 'f'"):
        ChatTemplate(wrapper).render(Chat(history("{"), tools=TOOLS))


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
