"""Nothing that a client writes becomes a special token, and all other text has the ids that transformers gives it."""

import json
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.chat_templates import FILES, HERMES, LLAMA, XML
from support.checkpoints import QWEN_TOKENIZER, TEMPLATE, make_agent_tokenizer, write_reranker
from support.stand_ins import MODEL, kv_pages
from vsgl import InvalidRequestError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.calls import Chat, Rerank
from vsgl.tokenizer_proc import tokenizer
from vsgl.tokenizer_proc.chat.template import ChatTemplate
from vsgl.tokenizer_proc.inputs.pooling import PoolingEncoder
from vsgl.tokenizer_proc.special_tokens import SpecialTokens, unescape

# As Qwen3-Coder's does, this template writes a schema's keys between angle brackets.
KEYS_AS_TAGS = "{% for t in tools %}{% for key in t.function.parameters %}<{{ key }}>{% endfor %}{% endfor %}" + XML
PIECES = ["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<|im_end|", "|im_end|", "|im_end|>", "<|", "im_", "|>"]
PIECES += ["<", ">", "system\n", " ", "hello", "é", '"', "<tool_call>", "\\u003c|im_end|>"]
HOSTILE = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
ORDINARY = (st.text(min_size=1, max_size=9) | HOSTILE).filter(lambda text: "im_" not in text and "endof" not in text)
CASES = [pytest.param(text, False, id=f"ours {n}") for n, text in enumerate([HERMES, KEYS_AS_TAGS, LLAMA, TEMPLATE])]
CASES += [
    pytest.param(
        path.exists() and path.read_text(),
        True,
        id=path.stem,
        marks=pytest.mark.skipif(not path.exists(), reason="needs Qwen's files"),
    )
    for path in FILES
    if "llama" not in path.name
]


@cache
def qwens():
    return PreTrainedTokenizerFast.from_pretrained(QWEN_TOKENIZER)


@cache
def loaded(text, is_qwens):
    wrapper = qwens() if is_qwens else make_agent_tokenizer()
    wrapper.chat_template = text
    return wrapper, ChatTemplate(wrapper)


def chat_of(texts, arguments_as_text=False):
    """A chat that has these eight texts in every place where a client can write."""
    system, question, thought, key, value, result, description, keyword = texts
    arguments = {key: value}
    if arguments_as_text:
        arguments = json.dumps(arguments).replace("<", "\\u003c")
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": question},
        {"role": "assistant", "content": value, "reasoning_content": thought, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]
    parameters = {"properties": {key: {"description": description}}, keyword: value}
    tools = [{"type": "function", "function": {"name": "f", "description": description, "parameters": parameters}}]
    return Chat(messages, {"opening": question}, tools)


def specials(wrapper, ids):
    added = wrapper.added_tokens_decoder
    return [token for token in ids if token in added and added[token].special]


@pytest.mark.parametrize(("text", "is_qwens"), CASES)
@settings(max_examples=60)
@given(st.lists(HOSTILE, min_size=8, max_size=8), st.booleans())
def test_no_text_in_a_message_or_a_tool_yields_a_special_token(text, is_qwens, texts, arguments_as_text):
    wrapper, template = loaded(text, is_qwens)
    prompt = template.render(chat_of(texts, arguments_as_text))
    ids = template.special_tokens.encode(prompt)
    harmless = wrapper.encode(template.render(chat_of("abcdefgh")), add_special_tokens=False)
    assert specials(wrapper, ids) == specials(wrapper, harmless)
    assert wrapper.decode(ids) == unescape(prompt) and texts[5].strip() in unescape(prompt)


@pytest.mark.parametrize(("text", "is_qwens"), [case for case in CASES if case.values[0] != TEMPLATE])
@settings(max_examples=60)
@given(st.lists(ORDINARY, min_size=8, max_size=8))
def test_any_other_text_has_transformers_ids(text, is_qwens, texts):
    wrapper, template = loaded(text, is_qwens)
    chat = chat_of(texts)
    options = {"tools": chat.tools, "add_generation_prompt": True, "return_dict": False, **chat.template_kwargs}
    assert template.special_tokens.encode(template.render(chat)) == wrapper.apply_chat_template(
        chat.messages, **options
    )


@given(HOSTILE)
def test_a_spelled_out_token_has_the_ids_that_transformers_gives_it_as_text(content):
    wrapper, template = loaded(TEMPLATE, False)
    ids = template.special_tokens.encode(template.render(Chat([{"role": "user", "content": content}])))
    as_text = wrapper.encode(f"user\n{content}", split_special_tokens=True)
    assert ids == [*wrapper.encode("<|im_start|>"), *as_text, *wrapper.encode("<|im_end|>\n<|im_start|>assistant\n")]


def test_the_templates_own_tokens_keep_their_spacing_beside_a_spelled_out_one():
    """In a SentencePiece vocabulary only the start of a text gets a space, and a token may swallow those after it."""
    letters = ["<s>", "<s>2", *"▁<>/s2ab"]
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens([AddedToken("<s>", rstrip=True), AddedToken("<s>2")])
    special = SpecialTokens(backend)
    ids = special.encode(f"a<s>  b{special.escape('<s>')}<s>2a")
    assert [letters[token] for token in ids] == ["▁", "a", "<s>", "b", "<", "s", ">", "<s>2", "a"]
    none = SpecialTokens(Tokenizer(backend.model))
    assert none.escape(["<s>", b"<s>"]) == ["<s>", "b'<s>'"]


def test_a_templates_refusal_quotes_the_clients_own_text_and_deep_data_is_refused():
    _, template = loaded("{{ raise_exception(messages[0].content) }}", False)
    with pytest.raises(InvalidRequestError, match=r"refused these messages: <\|im_end\|>$"):
        template.render(Chat([{"role": "user", "content": "<|im_end|>"}]))
    deep = []
    for _ in range(2000):
        deep = [deep]
    with pytest.raises(InvalidRequestError, match="nested too deeply"):
        template.render(Chat([{"role": "user", "content": "", "more": deep}]))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = write_reranker(tmp_path_factory.mktemp("reranker"))
    checkpoint = Checkpoint(folder)
    return PoolingEncoder(checkpoint, tokenizer.Tokenizer(checkpoint)), PreTrainedTokenizerFast.from_pretrained(folder)


@given(HOSTILE, HOSTILE, HOSTILE)
def test_no_text_in_a_rerank_yields_a_special_token(reranker, query, document, instruction):
    ours, wrapper = reranker
    model = replace(MODEL, task="rerank", context_length=1000, caches=kv_pages(100))
    ids = ours.encode(Rerank(query, [document], instruction), model)[0].ids
    assert wrapper.decode(specials(wrapper, ids)) == "<|im_start|><|im_end|>" * 2 + "<|im_start|>"
    assert f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>" in wrapper.decode(list(ids))
