"""Encoders' tokenizers built from a GGUF header, against the originals."""

import json
import struct
from base64 import b64encode
from itertools import pairwise
from pathlib import Path

import pytest
from tokenizers import Tokenizer, normalizers, processors
from transformers import BertTokenizer, XLMRobertaTokenizer

from support.checkpoints import make_tokenizer, real_model
from support.encoders import MINILM, MULTILINGUAL, VOCABULARY, make_word_piece
from support.gguf_encoders import tokenizer_keys
from vsgl.checkpoint.formats.gguf_tokenizer import tokenizer_config, tokenizer_json

TEXTS = [
    "hello world, the quick brown fox is jumping",
    "  Hello  WORLD!\r\n\n\tIt's 12345 o'clock ",
    "Caf\u00e9 cafe\u0301 \u4f60\u597d \U0001f98a\U0001f98a \u0928\u092e\u0938\u094d\u0924\u0947 \u00bd \ufb01 \u0130",
    "a[MASK]b [SEP] [unused0] ## ##ing a<mask> <mask> b </s> <unk> \u2581a",
    "zero\u200bwidth\u00a0no\x00break \u041f\u0440\u0438\u0432\u0435\u0442 \uff21\uff22 " + "x" * 120,
    "",
]


def build(keys, **changes):
    keys = keys | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Tokenizer.from_str(tokenizer_json({key: value for key, value in keys.items() if value is not None}))


def keys_of(original, token_types=2):
    return tokenizer_keys(json.loads(original.to_str()), token_types)


def assert_same_tokens(ours, original):
    assert ours.get_vocab() == original.get_vocab()
    for texts in [*([text] for text in TEXTS), *pairwise(TEXTS)]:
        got, expected = ours.encode(*texts), original.encode(*texts)
        assert (got.ids, got.type_ids) == (expected.ids, expected.type_ids), texts


def word_piece(more=(), **options):
    tokens = [*VOCABULARY, "[unused0]", "#", "###", "##\u2581", "\u00e9", "##\u00e9", *more]
    return BertTokenizer({token: index for index, token in enumerate(tokens)}, **options).backend_tokenizer


def unigram(**options):
    """Its character map turns "H" into "h". That is a trie of one key, in a double array."""
    units = [0] * 512
    units[0] = 256 << 10
    units[256 ^ ord("H")] = 1 << 10 | 1 << 8 | ord("H")
    units[256 ^ ord("H") ^ 1] = 1 << 31
    charsmap = struct.pack("<513I", 4 * len(units), *units) + b"h\0"
    words = ["\u2581", "\u2581hello", "\u2581the", "ing", "ll", "\u2581wor", "ld", *"abcdefghijklmnopqrstuvwxyz,"]
    pieces = [(text, 0.0) for text in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [(text, -2 - index / 8) for index, text in enumerate(words)]
    original = XLMRobertaTokenizer([*pieces, ("<mask>", 0.0)], **options).backend_tokenizer
    original.normalizer = normalizers.Precompiled(charsmap)
    assert original.normalizer.normalize_str("Hi") == "hi" and b64encode(charsmap).decode() in original.to_str()
    return original


@pytest.mark.parametrize("options", [{}, {"do_lower_case": False}, {"strip_accents": False}], ids=str)
def test_word_piece_gives_the_originals_ids_and_types(options):
    original = word_piece(**options)
    original.add_tokens(["world!"])
    assert_same_tokens(build(keys_of(original)), original)


@pytest.mark.parametrize("is_cased", [False, True])
def test_an_old_word_piece_file_needs_to_name_neither_its_casing_nor_its_special_tokens(is_cased):
    original = word_piece(["A", "H", "C"] if is_cased else [], do_lower_case=not is_cased)
    keys = keys_of(original)
    tokens = [token.replace("\u2581[unused", "[unused") for token in keys["tokenizer.ggml.tokens"]]
    missing = dict.fromkeys(["normalizer.lowercase", "add_sep_token", "seperator_token_id", "unknown_token_id"])
    ours = build(keys, tokens=tokens, bos_token_id=0, eos_token_id=None, add_bos_token=False, **missing)
    assert_same_tokens(ours, original)


def test_a_model_with_one_token_type_gives_it_to_both_texts():
    original = make_word_piece(has_types=False).backend_tokenizer
    assert_same_tokens(build(keys_of(original, 1)), original)
    assert set(build(keys_of(word_piece(), 1)).encode("a", "b").type_ids) == {0}


@pytest.mark.parametrize("add_prefix_space", [True, False])
def test_unigram_gives_the_originals_ids_and_has_its_mask_back(add_prefix_space):
    original = unigram(add_prefix_space=add_prefix_space)
    keys = keys_of(original, 1)
    assert_same_tokens(build(keys, add_space_prefix=add_prefix_space, add_sep_token=None), original)
    assert tokenizer_config(keys)["added_tokens_decoder"][original.token_to_id("<mask>")]["content"] == "<mask>"
    original.normalizer = None
    assert_same_tokens(build(keys, add_space_prefix=add_prefix_space, precompiled_charsmap=None), original)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"precompiled_charsmap": [9, 9, 0, 0, -1]}, "charsmap is damaged"), ({"scores": [0.0]}, "but 1 scores")],
)
def test_a_damaged_unigram_tokenizer_is_refused(changes, reason):
    with pytest.raises(ValueError, match=reason):
        build(keys_of(unigram(), 1), **changes)


def test_robertas_byte_level_tokenizer_gets_its_template():
    original = Tokenizer.from_str(make_tokenizer().backend_tokenizer.to_str())
    ids = original.get_vocab()
    tokens = sorted(ids, key=ids.get)
    first, last = "<|im_start|>", "<|im_end|>"
    original.post_processor = processors.RobertaProcessing((last, ids[last]), (first, ids[first]))
    merges = [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]]
    special = {"bos_token_id": ids[first], "eos_token_id": ids[last]}
    ours = build({}, model="gpt2", pre="roberta-bpe", tokens=tokens, merges=merges, token_type_count=1, **special)
    assert_same_tokens(ours, original)


@pytest.mark.slow
@pytest.mark.parametrize("name", [MINILM, MULTILINGUAL])
def test_real_tokenizers_come_back_from_their_gguf_form(name):
    original = Tokenizer.from_file(str(Path(real_model(name), "tokenizer.json")))
    original.no_padding()
    original.no_truncation()
    assert_same_tokens(build(keys_of(original)), original)
