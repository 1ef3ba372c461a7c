"""Tiny random encoders, saved by transformers, and what sentence-transformers makes of them."""

import json
from functools import lru_cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from support.checkpoints import write_modules

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PAD, _, CLS, SEP, _ = range(5)
LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789"
WORDS = ["hello", "world", "the", "quick", "brown", "fox", "sky", "is", "blue", "grass", "green", "##ing"]
VOCABULARY = [*SPECIAL, *".,?![]", *LETTERS, *(f"##{letter}" for letter in LETTERS), *WORDS]
HIDDEN, POSITIONS = 96, 300
ENCODER = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": HIDDEN,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "intermediate_size": 160,
    "max_position_embeddings": POSITIONS,
    "initializer_range": 0.15,
    "pad_token_id": PAD,
}


def make_word_piece(has_types=True):
    backend = Tokenizer(models.WordPiece({token: index for index, token in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    backend.add_special_tokens(SPECIAL)
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    pair = "[CLS] $A [SEP] $B:1 [SEP]:1" if has_types else "[CLS] $A [SEP] [SEP] $B [SEP]"
    backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", pair, [("[CLS]", CLS), ("[SEP]", SEP)])
    names = dict(zip(["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"], SPECIAL, strict=True))
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if has_types else [])]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, model_max_length=280, **names)


def write_encoder(folder, model_type="bert", labels=0, pooling="mean", **changes):
    """An embedder in sentence-transformers' layout, or with `labels` a classifier."""
    torch.manual_seed(0)
    has_types = "roberta" not in model_type
    sizes = ENCODER | {"type_vocab_size": 1 + has_types, "num_labels": labels or 2} | changes
    model = (AutoModelForSequenceClassification if labels else AutoModel).from_config(
        AutoConfig.for_model(model_type, **sizes)
    )
    unsettle(model)
    model.save_pretrained(folder)
    make_word_piece(has_types).save_pretrained(folder)
    if not labels:
        config = {"word_embedding_dimension": sizes["hidden_size"], "pooling_mode": pooling}
        write_modules(folder, Pooling=config, Normalize=None)
        Path(folder, "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 256}))
    return Path(folder)


@torch.no_grad()
def unsettle(model):
    """Fresh norms are ones and fresh biases are zeros, which would hide a loader that drops them."""
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.uniform_(-0.5, 0.5)
        elif "norm" in name.lower():
            weight.uniform_(0.7, 1.3)


@lru_cache(maxsize=2)
def reference_encoder(folder):
    return AutoModel.from_pretrained(folder, dtype=torch.float32).eval()


def sentence_transformer(folder):
    from sentence_transformers import SentenceTransformer  # It takes seconds to import.

    return SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})


def cross_encoder(folder):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu")
