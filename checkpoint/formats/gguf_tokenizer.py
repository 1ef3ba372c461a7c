"""Building a tokenizer from a GGUF file's vocabulary.

The file has the tokens, and either their merges or their scores. It does not have the rule by which text is split
before merging, but only that rule's name. A wrong rule would quietly harm the model, so an unknown one is refused.
"""

from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from vsgl.protocol.validation import JsonObject

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)  # The types of a token.
ADDED_TYPES = (UNKNOWN, CONTROL, USER_DEFINED)  # These are matched whole, before the text is split.
MAX_PIECE = 512  # SentencePiece makes no longer token.
SPACE = "\u2581"  # SentencePiece spells a space so.
SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# Further templates, such as one for tools, have a dot and their name after this key.
TEMPLATE_KEY = "tokenizer.chat_template"


def _words(letters: str, digits: str) -> str:
    """The pattern that Llama 3 and Qwen share: contractions, words, numbers, punctuation, and then white space."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


@dataclass(frozen=True)
class ByteLevelRule:
    """How a byte-level BPE vocabulary prepares text."""

    pattern: str | None = None  # Each match is split off first.
    gpt2_split: bool = False  # Whether GPT-2's own pattern is applied after that.
    nfc: bool = False
    ignore_merges: bool = False  # Whether a piece that is in the vocabulary is taken whole.
    add_bos: bool = False  # This holds unless the file says otherwise.


QWEN2 = ByteLevelRule(_words(r"\p{L}", r"\p{N}"), nfc=True)
LLAMA3 = ByteLevelRule(_words(r"\p{L}", r"\p{N}{1,3}"), ignore_merges=True, add_bos=True)
RULES = {
    "qwen2": QWEN2,
    "deepseek-r1-qwen": QWEN2,
    "qwen35": ByteLevelRule(_words(r"\p{L}\p{M}", r"\p{N}")),
    "llama-bpe": LLAMA3,
    "llama3": LLAMA3,
    "llama-v3": LLAMA3,
    "smollm": ByteLevelRule(r"\p{N}", gpt2_split=True),
    "gpt-2": ByteLevelRule(gpt2_split=True),
}


def build_tokenizer(metadata: dict[str, Any], suffix: str | None = None) -> Tokenizer:
    """Raises ValueError for a tokenizer that is unknown or damaged, and KeyError for a key that is missing.

    The token `suffix` is put after a text, unless the file asks for its EOS there.
    """
    tokens = metadata["tokenizer.ggml.tokens"]
    kinds = _token_types(metadata)
    if len(kinds) != len(tokens):
        raise ValueError(f"the tokenizer has {len(tokens):,} tokens, but {len(kinds):,} token types")
    size = len(tokens)
    while size and kinds[size - 1] == UNUSED:  # These only pad the vocabulary to the size of the embedding.
        size -= 1
    vocabulary: dict[str, int] = {}
    for index, token in enumerate(tokens[:size]):  # Every id needs a spelling of its own.
        vocabulary[f"[DUPLICATE{index}]" if token in vocabulary else token] = index

    model = metadata["tokenizer.ggml.model"]
    if model == "gpt2":
        tokenizer = _byte_level(vocabulary, metadata, _find_rule(metadata.get("tokenizer.ggml.pre")))
    elif model == "llama":
        tokenizer = _sentencepiece(vocabulary, metadata)
    else:
        raise ValueError(f"the tokenizer {model!r:.80} is not supported; vsgl builds gpt2 (byte-level BPE) and llama")
    added = [(token, kinds[index]) for token, index in vocabulary.items() if kinds[index] in ADDED_TYPES]
    tokenizer.add_tokens([AddedToken(token, special=kind != USER_DEFINED, normalized=False) for token, kind in added])

    ends = {
        "bos": metadata["tokenizer.ggml.bos_token_id"] if _adds_bos(metadata) else None,
        "eos": _added_eos(metadata, vocabulary, suffix),
    }
    if ids := {name: token for name, token in ends.items() if token is not None}:
        special = [{"id": name, "ids": [token], "tokens": [_token_at(tokens, token)]} for name, token in ids.items()]
        single = " ".join(part for part in ("bos", "$A", "eos") if part in ("$A", *ids))
        tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=special)
    return tokenizer


def tokenizer_config(metadata: dict[str, Any]) -> JsonObject:
    """What `tokenizer_config.json` would say."""
    tokens = metadata["tokenizer.ggml.tokens"]
    kinds = _token_types(metadata)
    # Without the second key, transformers would parse all of `tokenizer.json` once more to look for added tokens.
    config: JsonObject = {"clean_up_tokenization_spaces": False, "added_tokens_decoder": {}}
    for name, key in SPECIAL_TOKENS.items():
        if (index := metadata.get(f"tokenizer.ggml.{key}_token_id")) is not None:
            token = _token_at(tokens, index)
            # A token that is named here becomes special, and some models pad with an ordinary one, such as "!".
            if key in ("bos", "eos") or kinds[index] in ADDED_TYPES:
                config[name] = token
    templates = []
    for key, template in metadata.items():
        if f"{key}.".startswith(f"{TEMPLATE_KEY}.") and template:
            # llama.cpp starts a chat with BOS itself, so some converters take it out of the template.
            if _adds_bos(metadata) and "bos_token" not in template and config["bos_token"] not in template:
                template = "{{ bos_token }}" + template
            templates.append({"name": key[len(TEMPLATE_KEY) + 1 :] or "default", "template": template})
    if templates:
        config["chat_template"] = templates
    return config


def _token_types(metadata: dict[str, Any]) -> list[int]:
    return metadata.get("tokenizer.ggml.token_type") or [NORMAL] * len(metadata["tokenizer.ggml.tokens"])


def _adds_bos(metadata: dict[str, Any]) -> bool:
    usually = metadata["tokenizer.ggml.model"] == "llama" or _find_rule(metadata.get("tokenizer.ggml.pre")).add_bos
    return bool(metadata.get("tokenizer.ggml.add_bos_token", usually))


def _added_eos(metadata: dict[str, Any], vocabulary: dict[str, int], suffix: str | None) -> int | None:
    """The token that is put after a text, if one is."""
    if metadata.get("tokenizer.ggml.add_eos_token"):
        return int(metadata["tokenizer.ggml.eos_token_id"])
    return vocabulary.get(suffix) if suffix else None


def _token_at(tokens: list[str], index: int) -> str:
    if not 0 <= index < len(tokens):
        raise ValueError(f"a special token has the id {index}, but the tokenizer has {len(tokens):,} tokens")
    return tokens[index]


def _find_rule(name: Any) -> ByteLevelRule:
    if name is None:
        raise ValueError("the file is too old to name its pre-tokenizer; get a newer one, or convert the model again")
    if name not in RULES:
        raise ValueError(f"the pre-tokenizer {name!r:.80} is not supported; vsgl knows {', '.join(RULES)}")
    return RULES[name]


def _bpe(vocabulary: dict[str, int], merges: list[Any], **options: Any) -> Tokenizer:
    try:
        return Tokenizer(models.BPE(vocabulary, merges, **options))
    except Exception as error:  # The Rust library raises plain Exceptions.
        raise ValueError(f"the tokenizer is damaged: {error!s:.200}") from None


def _byte_level(vocabulary: dict[str, int], metadata: dict[str, Any], rule: ByteLevelRule) -> Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    tokenizer = _bpe(vocabulary, merges, ignore_merges=rule.ignore_merges)
    if rule.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(rule.pattern), "isolated")] if rule.pattern else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule.gpt2_split)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: dict[str, int], metadata: dict[str, Any]) -> Tokenizer:
    """SentencePiece merges whichever pair makes the token with the best score. That is BPE in order of score."""
    scores = dict(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.scores"], strict=True))
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores.get(token, 0))
        for cut in range(1, min(len(token), MAX_PIECE))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    unknown = _token_at(list(vocabulary), metadata.get("tokenizer.ggml.unknown_token_id", 0))
    tokenizer = _bpe(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    undoing = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", True):
        steps.append(normalizers.Prepend(SPACE))
        undoing.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence(undoing)
    return tokenizer
