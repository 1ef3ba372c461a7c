"""What an encoder is given for a text or a pair: transformers' ids and token types, also when they are cut."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from support.checkpoints import copy_checkpoint, edit_json
from support.encoders import CLS, SEP, make_word_piece
from support.stand_ins import MODEL, kv_pages
from vsgl import InvalidRequestError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.calls import Embed, Rerank
from vsgl.protocol.messages import Pooling
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.inputs.processor import InputProcessor
from vsgl.tokenizer_proc.tokenizer import PlainTokenizer

CONTEXT = 40
EMBEDDER = replace(MODEL, context_length=CONTEXT, caches=kv_pages(100), embedding_size=96, task="embed", head="none")
RERANKER = replace(EMBEDDER, task="rerank", head="classifier")
WORDS = st.sampled_from(["Hello", "world", "the", "jumping", "é", "?", "東京", "\n"])
TEXT = st.integers(1, 60).flatmap(lambda count: st.lists(WORDS, min_size=count, max_size=count)).map(" ".join)
SIDE = st.sampled_from(["left", "right"])
LONG = "the quick brown fox " * 20


def load(folder):
    return InputProcessor(Checkpoint(folder), EngineConfig()).pooling


def encode(encoder, call):
    (one,) = encoder.encode(call, RERANKER if isinstance(call, Rerank) else EMBEDDER)
    return list(one.ids), one.task


def types_of(ids, task):
    return [int(at >= (task.second_text or len(ids))) for at in range(len(ids))]


@pytest.fixture(scope="module")
def bert(tiny_bert):
    return load(tiny_bert)


@pytest.fixture(scope="module")
def theirs():
    return make_word_piece()


@given(TEXT, st.integers(3, CONTEXT), SIDE)
def test_a_text_or_its_ids_are_cut_as_transformers_cuts_them(bert, theirs, text, limit, side):
    theirs.truncation_side = side
    expected = theirs.encode(text, truncation=True, max_length=limit)
    for one in (text, theirs.encode(text)):
        ids, task = encode(bert, Embed([one], truncate_to=limit, truncation_side=side))
        assert ids == expected and task == Pooling(None, (), 0, ("mean",), True, full_attention=True)


@given(TEXT, TEXT, st.integers(5, CONTEXT), SIDE)
def test_a_pair_is_cut_longest_first_and_has_transformers_types(bert, theirs, query, document, limit, side):
    theirs.truncation_side = side
    expected = theirs([query], [document], truncation="longest_first", max_length=limit)
    ids, task = encode(bert, Rerank(query, [document], truncate_to=limit, truncation_side=side))
    assert [ids] == expected["input_ids"] and [types_of(ids, task)] == expected["token_type_ids"]
    assert (task.modes, task.normalizes, task.labels, task.full_attention) == (("cls",), False, (), True)


def test_a_document_is_cut_to_its_own_limit_and_may_be_empty(bert, theirs):
    assert encode(bert, Rerank("sky", [LONG], document_tokens=2))[0] == theirs.encode("sky", "the quick")
    assert [encode(bert, Rerank("sky", [""]))[0]] == theirs(["sky"], [""])["input_ids"]


@pytest.mark.parametrize(
    ("config", "tokenizer"),
    [
        ({}, {"model_input_names": ["input_ids", "attention_mask"]}),
        ({}, {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ({}, {"tokenizer_class": "BertTokenizer"}),
        ({"type_vocab_size": 1}, {}),
    ],
    ids=str,
)
def test_a_pair_has_token_types_only_if_transformers_would_pass_them(tiny_cross_encoder, tmp_path, config, tokenizer):
    edit_json(copy_checkpoint(tiny_cross_encoder, tmp_path) / "config.json", **config)
    path = tmp_path / "tokenizer_config.json"
    saved = json.loads(path.read_text())
    del saved["model_input_names"]
    path.write_text(json.dumps(saved | tokenizer))
    ids, task = encode(load(tmp_path), Rerank("the sky", ["is blue"]))
    expected = AutoTokenizer.from_pretrained(tmp_path)("the sky", "is blue")
    assert ids == expected["input_ids"]
    assert types_of(ids, task) == ((not config and expected.get("token_type_ids")) or [0] * len(ids))


def test_a_spelled_special_token_stays_text(bert, theirs):
    text = "a [SEP] [CLS]"
    spelled = theirs.encode(text.lower(), add_special_tokens=False)
    assert encode(bert, Embed([text]))[0] == [CLS, *spelled, SEP]
    assert encode(bert, Rerank(text, [text]))[0] == [CLS, *spelled, SEP, *spelled, SEP]


@pytest.mark.parametrize("pre_tokenizer", [pre_tokenizers.Metaspace(), None], ids=["by words", "whole"])
def test_a_special_token_that_is_a_piece_of_a_unigram_model_stays_text_too(tiny_bert, tmp_path, pre_tokenizer):
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    pieces = [(piece, 0.0) for piece in special] + [(piece, -5.0) for piece in [*"\u2581<>/spadunk", "<a"]]
    backend = Tokenizer(models.Unigram(pieces, unk_id=3))
    backend.add_special_tokens(special)
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizer
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(copy_checkpoint(tiny_bert, tmp_path))
    encoder = load(tmp_path)
    ids, _ = encode(encoder, Embed(["a<pad></s><unk>\uff1cs\uff1e"]))
    assert "".join(map(backend.id_to_token, ids[1:-1])).endswith("a<pad></s><unk><s>") and min(ids[1:-1]) > 3
    ids, task = encode(encoder, Rerank("a<a", ["spa"]))
    assert ids == backend.encode("a<a", "spa").ids and task.second_text is None


def test_the_checkpoints_prompt_case_and_side_are_used(tiny_bert, tmp_path, theirs):
    edit_json(copy_checkpoint(tiny_bert, tmp_path) / "sentence_bert_config.json", do_lower_case=True)
    edit_json(tmp_path / "tokenizer.json", normalizer={"type": "NFC"})
    edit_json(tmp_path / "tokenizer_config.json", truncation_side="left")
    prompts = {"prompts": {"query": "The sky ", "other": "grass "}, "default_prompt_name": "query", "truncate_dim": 8}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    encoder = load(tmp_path)
    assert encode(encoder, Embed(["is BLUE"]))[0] == theirs.encode("the sky is blue")
    assert encode(encoder, Embed(["is BLUE"], truncate_to=5))[0] == theirs.encode("sky is blue")
    assert encode(encoder, Embed(["is"]))[1].dimensions == 8
    assert encode(encoder, Rerank("is", ["blue"]))[0] == theirs.encode("the sky is", "blue")


def test_xlm_robertas_class_makes_no_token_of_a_last_blank(tiny_bert, tmp_path):
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in [*special, *"\u2581ab"]], unk_id=3))
    backend.add_special_tokens(special)
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(copy_checkpoint(tiny_bert, tmp_path))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="XLMRobertaTokenizer")
    edit_json(tmp_path / "config.json", model_type="xlm-roberta")
    assert encode(load(tmp_path), Embed(["a  b "]))[0] == AutoTokenizer.from_pretrained(tmp_path).encode("a  b ")


@pytest.mark.parametrize("truncate", [False, True])
def test_a_usual_text_is_tokenized_once_and_so_is_a_query(bert, monkeypatch, truncate):
    seen, usual = [], PlainTokenizer.encode
    monkeypatch.setattr(PlainTokenizer, "encode", lambda self, text: seen.append(text) or usual(self, text))
    texts = ["hello world " * 120, "the sky"]
    bert.encode(Embed(texts, truncate=truncate), replace(EMBEDDER, context_length=256))
    bert.encode(Rerank("fox", texts, truncate=truncate), replace(RERANKER, context_length=256))
    assert seen == [*texts, "fox", *texts]


def test_many_blanks_do_not_hide_the_words_after_them(bert, theirs):
    assert encode(bert, Embed([" " * 30_000 + "the sky"], truncate=True))[0] == theirs.encode("the sky")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Embed([LONG], first_index=3), "input 3: prompt has 82 tokens but the context holds 40; .* set truncate"),
        (Embed([LONG], truncate_to=CONTEXT + 1), "input 0: prompt has 82 tokens"),
        (Embed([LONG * 1000]), "input 0: prompt has over 4,136 tokens but the context holds 40; .* set truncate"),
        (Embed([" " * 10**6 + "a"], truncate=True), "input 0: prompt has 1,000,001 characters"),
        (Embed(["a"], truncate_to=2), "input 0: it cannot be cut to 2 tokens, since the 2 that go around it"),
        (Rerank("a", [LONG], first_index=2), "document 2, with the query: prompt has 84 tokens"),
        (Rerank(LONG * 1000, ["a"]), "the query: prompt has over 4,136 tokens"),
        (Rerank("a", ["b"], "Find foxes"), "instruction cannot be honoured"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_an_encoder_cannot_take_is_refused_by_name(bert, call, message):
    with pytest.raises(InvalidRequestError, match=message):
        encode(bert, call)
