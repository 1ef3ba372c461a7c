"""Writing `tokenizer.json` from a GGUF file's vocabulary.

The file has the tokens, and either their merges or their scores. It does not have the rule by which text is split
before merging, but only that rule's name. A wrong rule would quietly harm the model, so an unknown one is refused.

The `tokenizers` library writes only the rules. The tokens and the merges are put into its JSON afterwards, since it
would take half a second to index them. The tokenizer process does that anyway, and then refuses any damaged merge.
"""

import json
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from vsgl.protocol.validation import JsonObject

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)  # The types of a token.
ADDED_TYPES = (UNKNOWN, CONTROL, USER_DEFINED)  # These are matched whole, before the text is split.
MATCHED_AS_IT_IS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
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


def tokenizer_json(metadata: dict[str, Any], suffix: str | None = None) -> str:
    """Raises ValueError for a tokenizer that is unknown or damaged, and KeyError for a key that is missing.

    The token `suffix` is put after a text, unless the file asks for its EOS there.
    """
    tokens = metadata["tokenizer.ggml.tokens"]
    kinds = _token_types(metadata)
    size = len(tokens)
    while size and kinds[size - 1] == UNUSED:  # These only pad the vocabulary to the size of the embedding.
        size -= 1
    vocabulary = _vocabulary(tokens[:size])

    model = metadata["tokenizer.ggml.model"]
    if model == "gpt2":
        tokenizer = _byte_level(_find_rule(metadata.get("tokenizer.ggml.pre")))
        merges: list[Any] = list(metadata["tokenizer.ggml.merges"])
    elif model == "llama":
        tokenizer = _sentencepiece(vocabulary, metadata)
        merges = _merges_by_score(vocabulary, metadata)
    else:
        raise ValueError(f"the tokenizer {model!r:.80} is not supported; vsgl builds gpt2 (byte-level BPE) and llama")

    ends = {
        "bos": metadata["tokenizer.ggml.bos_token_id"] if _adds_bos(metadata) else None,
        "eos": _added_eos(metadata, vocabulary, suffix),
    }
    if ids := {name: token for name, token in ends.items() if token is not None}:
        special = [{"id": name, "ids": [token], "tokens": [_token_at(tokens, token)]} for name, token in ids.items()]
        single = " ".join(part for part in ("bos", "$A", "eos") if part in ("$A", *ids))
        tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=special)

    saved = json.loads(tokenizer.to_str())
    saved["model"] |= {"vocab": vocabulary, "merges": merges}
    saved["added_tokens"] = [{"id": index, **token} for index, token in _added_tokens(vocabulary, kinds).items()]
    return json.dumps(saved, ensure_ascii=False)


def tokenizer_config(metadata: dict[str, Any]) -> JsonObject:
    """What `tokenizer_config.json` would say."""
    tokens = metadata["tokenizer.ggml.tokens"]
    kinds = _token_types(metadata)
    added = _added_tokens(_vocabulary(tokens), kinds)
    config: JsonObject = {"clean_up_tokenization_spaces": False, "added_tokens_decoder": added}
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


def _vocabulary(tokens: list[str]) -> dict[str, int]:
    vocabulary: dict[str, int] = {}
    for index, token in enumerate(tokens):  # Every id needs a spelling of its own.
        vocabulary[f"[DUPLICATE{index}]" if token in vocabulary else token] = index
    return vocabulary


def _added_tokens(vocabulary: dict[str, int], kinds: list[int]) -> dict[int, JsonObject]:
    return {
        index: {"content": token, "special": kinds[index] != USER_DEFINED, **MATCHED_AS_IT_IS}
        for token, index in vocabulary.items()
        if token and kinds[index] in ADDED_TYPES
    }


def _token_types(metadata: dict[str, Any]) -> list[int]:
    count = len(metadata["tokenizer.ggml.tokens"])
    kinds: list[int] = metadata.get("tokenizer.ggml.token_type") or [NORMAL] * count
    if len(kinds) != count:
        raise ValueError(f"the tokenizer has {count:,} tokens, but {len(kinds):,} token types")
    return kinds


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


def _byte_level(rule: ByteLevelRule) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=rule.ignore_merges))
    if rule.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(rule.pattern), "isolated")] if rule.pattern else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule.gpt2_split)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _merges_by_score(vocabulary: dict[str, int], metadata: dict[str, Any]) -> list[tuple[str, str]]:
    """SentencePiece merges whichever pair makes the token with the best score. That is BPE in order of score."""
    scores = dict(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.scores"], strict=True))
    return [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores.get(token, 0))
        for cut in range(1, min(len(token), MAX_PIECE))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]


def _sentencepiece(vocabulary: dict[str, int], metadata: dict[str, Any]) -> Tokenizer:
    unknown = _token_at(list(vocabulary), metadata.get("tokenizer.ggml.unknown_token_id", 0))
    tokenizer = Tokenizer(models.BPE(unk_token=unknown, fuse_unk=True, byte_fallback=True))
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    undoing = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", True):
        steps.append(normalizers.Prepend(SPACE))
        undoing.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence(undoing)
    return tokenizer
