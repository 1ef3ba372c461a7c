"""The index that is made from each token's bytes, against the one that llguidance makes of the same file."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from support.checkpoints import QWEN_TOKENIZER, make_agent_tokenizer
from vsgl.tokenizer_proc.inputs.grammar import OPTIONS
from vsgl.worker_proc.vocabulary import index_vocabulary

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "string", "maxLength": 9}}}
GRAMMAR = f"{OPTIONS}\nstart: <think> /(.|\\n)*/ </think> %json {json.dumps(SCHEMA)}"
ANSWER = '<think>caf\u00e9 [tag]  \u4f60\u597d\n</think>{"a": "the quick brown fox", "b": "jumps"}'


def unchanged(_):
    pass


def with_odd_added_tokens(saved):
    plain = saved["added_tokens"][-1]
    for content, special in [("[tag]", False), ("  ", False), ("\u4f60\u597d", False), ("[END]", True), ("a", False)]:
        saved["added_tokens"].append(plain | {"id": 9999, "content": content, "special": special})


def with_a_token_of_no_bytes(saved):
    saved["model"]["vocab"]["\u4e16"] = len(saved["model"]["vocab"])


def as_sentencepiece(saved):
    saved["decoder"] = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}]}


def assert_same_index(path, follows=True):
    ours, theirs = index_vocabulary(path, [2, 1]), LLTokenizer(str(path), eos_token=[2, 1])
    assert (ours.vocab_size, ours.eos_tokens) == (theirs.vocab_size, theirs.eos_tokens)
    for read in (lambda index, token: index.decode_bytes([token]), LLTokenizer.is_special_token):
        assert all(read(ours, token) == read(theirs, token) for token in range(theirs.vocab_size))
    matchers = [LLMatcher(index, GRAMMAR) for index in (ours, theirs)]
    for token in Tokenizer.from_file(str(path)).encode(ANSWER).ids if follows else []:
        assert matchers[0].compute_bitmask() == matchers[1].compute_bitmask()
        assert all(matcher.consume_token(token) for matcher in matchers)


@pytest.mark.parametrize("change", [unchanged, with_odd_added_tokens, with_a_token_of_no_bytes, as_sentencepiece])
def test_tokens_and_masks_are_those_of_llguidances_own_reader(tmp_path, change):
    saved = json.loads(make_agent_tokenizer().backend_tokenizer.to_str())
    change(saved)
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    assert_same_index(path, follows=change is not as_sentencepiece)


def test_so_are_those_of_qwen3s_tokenizer():
    if not (path := QWEN_TOKENIZER / "tokenizer.json").exists():
        pytest.skip("needs Qwen3's tokenizer")
    assert_same_index(path)
