"""Tokenizers built from a GGUF header, against llama.cpp's published cases and against the originals."""

import json
import os
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from transformers import LlamaTokenizer, Qwen2Tokenizer

from support.checkpoints import QWEN_TOKENIZER, SMOLLM, make_tokenizer, real_model
from vsgl.checkpoint.formats.gguf_header import read_header
from vsgl.checkpoint.formats.gguf_tokenizer import tokenizer_config, tokenizer_json
from vsgl.checkpoint.formats.gguf_vocabulary import CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED

# This is the folder of `scripts/bench/make_peer.sh`, which has llama.cpp's sources.
CASES = Path(os.environ.get("VSGL_PEER", "/tmp/peer"), "llama.cpp/models")
TEXTS = [
    "hello world, the quick brown fox",
    "  It's 12345 o'clock,\r\n\n\tWE'RE   late!!\n",
    "cafe\u0301 caf\u00e9 \u4f60\u597d \U0001f98a \u0928\u092e\u0938\u094d\u0924\u0947 \u00bd",
    "<|im_start|>user\n<think>a</think><|im_end|> <|endoftext|>",
]


def build_tokenizer(metadata):
    return Tokenizer.from_str(tokenizer_json(metadata))


def metadata_of(original, pre):
    """What llama.cpp's converter writes for a byte-level tokenizer."""
    vocabulary = original.get_vocab()
    added = {token.content: token.special for token in original.get_added_tokens_decoder().values()}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = [NORMAL if token not in added else CONTROL if added[token] else USER_DEFINED for token in tokens]
    merges = [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]]
    fields = {
        "model": "gpt2",
        "pre": pre,
        "merges": merges,
        "tokens": [*tokens, "[PAD]"],
        "token_type": [*kinds, UNUSED],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def assert_same_tokens(ours, original, texts=TEXTS):
    assert ours.get_vocab_size() == original.get_vocab_size()
    for text in texts:
        ids = original.encode(text).ids
        assert ours.encode(text).ids == ids
        assert ours.decode(ids) == original.decode(ids)


@pytest.mark.parametrize("name", ["qwen2", "qwen35", "llama-bpe", "llama-spm", "gpt-2", "bert-bge", "gemma-4"])
def test_llama_cpps_published_cases(name):
    if not (path := CASES / f"ggml-vocab-{name}.gguf").exists():
        pytest.skip("needs llama.cpp's sources; set VSGL_PEER")
    tokenizer = build_tokenizer(read_header(path).metadata)
    separator = "\n__ggml_vocab_test__\n"  # Not every file ends with one.
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40 and [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == expected


def test_qwens_rule_is_that_of_transformers():
    saved = json.loads(make_tokenizer().backend_tokenizer.to_str())["model"]
    original = Qwen2Tokenizer(vocab=saved["vocab"], merges=list(map(tuple, saved["merges"])))
    original.add_tokens(["<think>", "</think>"])
    ours = build_tokenizer(metadata_of(original.backend_tokenizer, "qwen2"))
    assert_same_tokens(ours, original.backend_tokenizer)
    for text in TEXTS:
        assert ours.pre_tokenizer.pre_tokenize_str(text) == original.backend_tokenizer.pre_tokenizer.pre_tokenize_str(
            text
        )


@pytest.mark.parametrize("pre", ["qwen2", "smollm"])
def test_a_real_tokenizer_comes_back_from_its_header(pre):
    path = (QWEN_TOKENIZER if pre == "qwen2" else real_model(SMOLLM)) / "tokenizer.json"
    if not path.exists():
        pytest.skip("needs Qwen3's tokenizer")
    original = Tokenizer.from_file(str(path))
    assert_same_tokens(build_tokenizer(metadata_of(original, pre)), original)


@pytest.mark.parametrize("add_space_prefix", [True, False])
def test_sentencepiece_merges_follow_the_scores(add_space_prefix):
    pieces = ["\u2581", *"abc", "bc", "ab", "\u2581a", "\u2581abc"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    fields = {"model": "llama", "tokens": tokens, "scores": [-float(index) for index in range(len(tokens))]}
    fields |= {"token_type": [UNKNOWN, CONTROL, CONTROL] + [NORMAL] * (len(tokens) - 3), "bos_token_id": 1}
    fields["add_space_prefix"] = add_space_prefix
    ours = build_tokenizer({f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    merges = [("b", "c"), ("a", "b"), ("\u2581", "a"), ("\u2581a", "bc")]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    original = LlamaTokenizer(vocabulary, merges, add_prefix_space=add_space_prefix)
    original.add_bos_token = True
    assert_same_tokens(ours, original.backend_tokenizer, ["abc abc ab", "cab \u00e9\n"])
    assert ours.encode("abc abc").tokens[-1] == "\u2581abc" and ours.encode("a").ids[0] == 1


@pytest.mark.parametrize(
    ("template", "expected"), [("hi", "{{ bos_token }}hi"), ("<s>hi", "<s>hi"), ("{{bos_token}}hi", "{{bos_token}}hi")]
)
def test_a_chat_starts_with_one_bos_if_the_file_asks_for_it(template, expected):
    fields = {"model": "llama", "tokens": ["a", "<s>"], "bos_token_id": 1, "add_bos_token": True}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    assert "chat_template" not in tokenizer_config(metadata)
    config = tokenizer_config(metadata | {"tokenizer.chat_template": template})
    assert config["chat_template"] == [{"name": "default", "template": expected}]


def test_a_token_that_is_there_twice_shifts_no_other():
    fields = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "a", "b"], "merges": []}
    tokenizer = build_tokenizer({f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    assert tokenizer.get_vocab_size() == 3 and tokenizer.encode("ab").ids == [0, 2]


def test_gpt_4os_rule_splits_at_capitals_and_keeps_contractions_and_slashes():
    ours = build_tokenizer(metadata_of(make_tokenizer().backend_tokenizer, "gpt-4o"))
    pieces = [
        "get",
        "HTTPResponse",
        " WE'RE",
        " it's",
        " ",
        "123",
        "45",
        ";\n/",
        "cafe\u0301",
        " ",
        " \u4f60\u597d",
        "\n",
    ]
    text = "".join(pieces)
    assert [text[start:end] for _, (start, end) in ours.pre_tokenizer.pre_tokenize_str(text)] == pieces


def gemma_like(model, pieces, **fields):
    kinds = {"<unk>": UNKNOWN, "<bos>": CONTROL} | pieces | {f"<0x{byte:02X}>": NORMAL for byte in range(256)}
    fields |= {"model": model, "tokens": list(kinds), "token_type": list(kinds.values()), "bos_token_id": 1}
    fields["scores"] = [-float(index) for index in range(len(kinds))]
    return build_tokenizer({f"tokenizer.ggml.{key}": value for key, value in fields.items()})


def test_gemma_4s_merges_are_the_listed_ones_and_a_text_gets_a_bos_and_no_space():
    pieces = dict.fromkeys(["\u2581", *"abc\n", "bc", "ab", "\u2581ab", "\n\n"], NORMAL)
    ours = gemma_like("gemma4", pieces, merges=["\n \n", "a b", "b c", "\u2581 ab"], add_bos_token=False)
    encoding = ours.encode("abc abc\n\n\u00e9")
    assert encoding.tokens == ["<bos>", "ab", "c", "\u2581ab", "c", "\n\n", "<0xC3>", "<0xA9>"]
    assert ours.decode(encoding.ids) == "abc abc\n\n\u00e9" and ours.decode(ours.encode(" a").ids) == " a"


def test_gemma_3s_runs_of_spaces_are_whole_tokens_and_its_special_tokens_come_of_no_merge():
    pieces = dict.fromkeys(["\u2581", *"<bos>", "\u2581b", "<b", "os", "os>"], NORMAL)
    pieces |= dict.fromkeys(["  ", "   ", "<start_of_image>"], USER_DEFINED)
    ours = gemma_like("llama", pieces, add_space_prefix=False)
    assert ours.encode("b b   b").tokens == ["<bos>", "b", "\u2581b", "   ", "b"]
    assert ours.decode(ours.encode(" b   b<start_of_image>").ids) == " b   b"
    assert [token.value for token in ours.model.tokenize("<bos>")] == ["<b", "os>"]
