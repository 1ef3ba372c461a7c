"""The tokenizers that only encoders have, WordPiece and Unigram, and the tokens that go around an encoder's input."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from vsgl.checkpoint.formats.gguf_layouts import TOKEN_TYPE_COUNT
from vsgl.checkpoint.formats.gguf_vocabulary import CONTINUATION, NORMAL, SPACE, Vocabulary
from vsgl.protocol.validation import JsonObject


def word_piece(vocabulary: Vocabulary, metadata: dict[str, Any]) -> tuple[Tokenizer, JsonObject]:
    """This gives the rules, and what belongs in their `model`."""
    unknown = vocabulary.token_at(_special_id(vocabulary, metadata, "[UNK]", "unknown"))
    tokenizer = Tokenizer(models.WordPiece(unk_token=unknown, continuing_subword_prefix=CONTINUATION))
    # Only newer files say whether text is lower-cased. It is if the vocabulary could not spell a capital.
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=metadata.get("tokenizer.ggml.normalizer.lowercase", "A" not in vocabulary.ids),
        strip_accents=metadata.get("tokenizer.ggml.normalizer.strip_accents"),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece(CONTINUATION)
    return tokenizer, {"vocab": vocabulary.ids}


def unigram(vocabulary: Vocabulary, metadata: dict[str, Any]) -> tuple[Tokenizer, JsonObject]:
    """This is transformers' tokenizer for XLM-RoBERTa, to which any run of white space is one break between words."""
    tokenizer = Tokenizer(models.Unigram())
    if charsmap := metadata.get("tokenizer.ggml.precompiled_charsmap"):
        try:
            tokenizer.normalizer = normalizers.Precompiled(bytes(byte % 256 for byte in charsmap))  # It may be signed.
        except Exception:  # The Rust library raises plain Exceptions.
            raise ValueError("the tokenizer's precompiled_charsmap is damaged") from None
    scheme = "always" if metadata.get("tokenizer.ggml.add_space_prefix", True) else "never"
    spaces = pre_tokenizers.Metaspace(SPACE, scheme)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaces])
    tokenizer.decoder = decoders.Metaspace(SPACE, scheme)
    scores = metadata["tokenizer.ggml.scores"]
    if len(scores) != len(vocabulary.tokens):
        raise ValueError(f"the tokenizer has {len(vocabulary.tokens):,} tokens, but {len(scores):,} scores")
    # An unknown character costs a little more than the worst piece, so a filler's very low score must not count.
    pieces = [
        (token, scores[index] if vocabulary.kinds[index] == NORMAL else 0.0) for token, index in vocabulary.ids.items()
    ]
    return tokenizer, {"vocab": pieces, "unk_id": metadata["tokenizer.ggml.unknown_token_id"]}


def encoder_template(vocabulary: Vocabulary, metadata: dict[str, Any]) -> processors.TemplateProcessing:
    """Every encoder was trained with a token at each end of its input, whatever `add_bos_token` may say.

    BERT puts one separator between the texts of a pair, and gives the second text a type of its own. RoBERTa puts two.
    """
    ids = {
        "cls": _special_id(vocabulary, metadata, "[CLS]", "cls", "bos"),
        "sep": _special_id(vocabulary, metadata, "[SEP]", "seperator", "eos"),  # GGUF spells it so.
    }
    if metadata.get("tokenizer.ggml.add_sep_token", metadata["tokenizer.ggml.model"] != "bert"):
        pair = "cls $A sep sep $B sep"
    else:
        pair = "cls $A sep $B:1 sep:1" if metadata[TOKEN_TYPE_COUNT] > 1 else "cls $A sep $B sep"
    special = [{"id": name, "ids": [token], "tokens": [vocabulary.token_at(token)]} for name, token in ids.items()]
    return processors.TemplateProcessing(single="cls $A sep", pair=pair, special_tokens=special)


def _special_id(vocabulary: Vocabulary, metadata: dict[str, Any], spelling: str, *names: str) -> int:
    """BERT's spelling comes first, since converters have copied ids that BERT never uses from `config.json`."""
    if spelling in vocabulary.ids:
        return vocabulary.ids[spelling]
    keys = [f"tokenizer.ggml.{name}_token_id" for name in names]
    return int(metadata[next((key for key in keys if key in metadata), keys[-1])])
