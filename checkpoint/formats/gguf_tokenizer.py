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

from vsgl.checkpoint.formats.gguf_encoder_tokenizers import encoder_template, unigram, word_piece
from vsgl.checkpoint.formats.gguf_layouts import TOKEN_TYPE_COUNT
from vsgl.checkpoint.formats.gguf_vocabulary import ADDED_TYPES, CONTROL, SPACE, Vocabulary
from vsgl.protocol.validation import JsonObject

MAX_PIECE = 512  # SentencePiece makes no longer token.
SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# Further templates, such as one for tools, have a dot and their name after this key.
TEMPLATE_KEY = "tokenizer.chat_template"


def _words(letters: str, digits: str) -> str:
    """The pattern that Llama 3 and Qwen share: contractions, words, numbers, punctuation, and then white space."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _cased_words() -> str:
    """The pattern of OpenAI's o200k. A word ends where its case goes up, and keeps its contraction."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    return (
        f"{lead}{upper}*{lower}+{contraction}|{lead}{upper}+{lower}*{contraction}"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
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
    "gpt-4o": ByteLevelRule(_cased_words(), ignore_merges=True),
    "smollm": ByteLevelRule(r"\p{N}", gpt2_split=True),
    "gpt-2": ByteLevelRule(gpt2_split=True),
    "roberta-bpe": ByteLevelRule(gpt2_split=True),
}


def tokenizer_json(metadata: dict[str, Any], suffix: str | None = None) -> str:
    """Raises ValueError for a tokenizer that is unknown or damaged, and KeyError for a key that is missing.

    The token `suffix` is put after a text, unless the file asks for its EOS there.
    """
    vocabulary = Vocabulary.read(metadata)
    is_encoder = TOKEN_TYPE_COUNT in metadata
    builders = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _sentencepiece_with_merges}
    if is_encoder:
        builders |= {"bert": word_piece, "t5": unigram}
    if (name := metadata["tokenizer.ggml.model"]) not in builders:
        raise ValueError(
            f"the tokenizer {name!r:.80} is not supported; vsgl builds gpt2 (byte-level BPE), llama and gemma4, "
            "and for an encoder also bert and t5"
        )
    tokenizer, model = builders[name](vocabulary, metadata)
    if is_encoder:
        tokenizer.post_processor = encoder_template(vocabulary, metadata)
    elif template := _decoder_template(vocabulary, metadata, suffix):
        tokenizer.post_processor = template

    saved = json.loads(tokenizer.to_str())
    saved["model"] |= model
    saved["added_tokens"] = [{"id": index, **token} for index, token in vocabulary.added.items()]
    return json.dumps(saved, ensure_ascii=False)


def tokenizer_config(metadata: dict[str, Any]) -> JsonObject:
    """What `tokenizer_config.json` would say."""
    vocabulary = Vocabulary.read(metadata)
    config: JsonObject = {"clean_up_tokenization_spaces": False, "added_tokens_decoder": vocabulary.added}
    for name, key in SPECIAL_TOKENS.items():
        if (index := metadata.get(f"tokenizer.ggml.{key}_token_id")) is not None:
            token = vocabulary.token_at(index)
            # A token that is named here becomes special, and some models pad with an ordinary one, such as "!".
            if key in ("bos", "eos") or vocabulary.kinds[index] in ADDED_TYPES:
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


def _decoder_template(
    vocabulary: Vocabulary, metadata: dict[str, Any], suffix: str | None
) -> processors.TemplateProcessing | None:
    ends = {
        "bos": metadata["tokenizer.ggml.bos_token_id"] if _adds_bos(metadata) else None,
        "eos": _added_eos(metadata, vocabulary.ids, suffix),
    }
    if not (ids := {name: token for name, token in ends.items() if token is not None}):
        return None
    special = [{"id": name, "ids": [token], "tokens": [vocabulary.token_at(token)]} for name, token in ids.items()]
    single = " ".join(part for part in ("bos", "$A", "eos") if part in ("$A", *ids))
    return processors.TemplateProcessing(single=single, special_tokens=special)


def _adds_bos(metadata: dict[str, Any]) -> bool:
    if metadata["tokenizer.ggml.model"] == "gemma4":  # Early files say that it has none, but the model needs one.
        return True
    usually = metadata["tokenizer.ggml.model"] == "llama" or _find_rule(metadata.get("tokenizer.ggml.pre")).add_bos
    return bool(metadata.get("tokenizer.ggml.add_bos_token", usually))


def _added_eos(metadata: dict[str, Any], vocabulary: dict[str, int], suffix: str | None) -> int | None:
    """The token that is put after a text, if one is."""
    if metadata.get("tokenizer.ggml.add_eos_token"):
        return int(metadata["tokenizer.ggml.eos_token_id"])
    return vocabulary.get(suffix) if suffix else None


def _find_rule(name: Any) -> ByteLevelRule:
    if name is None:
        raise ValueError("the file is too old to name its pre-tokenizer; get a newer one, or convert the model again")
    if name not in RULES:
        raise ValueError(f"the pre-tokenizer {name!r:.80} is not supported; vsgl knows {', '.join(RULES)}")
    return RULES[name]


def _byte_level(vocabulary: Vocabulary, metadata: dict[str, Any]) -> tuple[Tokenizer, JsonObject]:
    """This gives the rules, and what belongs in their `model`."""
    rule = _find_rule(metadata.get("tokenizer.ggml.pre"))
    tokenizer = Tokenizer(models.BPE(ignore_merges=rule.ignore_merges))
    if rule.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(rule.pattern), "isolated")] if rule.pattern else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule.gpt2_split)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, {"vocab": vocabulary.ids, "merges": list(metadata["tokenizer.ggml.merges"])}


def _merges_by_score(vocabulary: Vocabulary, metadata: dict[str, Any]) -> list[tuple[str, str]]:
    """SentencePiece merges whichever pair makes the token with the best score. That is BPE in order of score.

    No merge makes a control token, or else a client's text could become one.
    """
    scores = dict(zip(metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.scores"], strict=True))
    ids = vocabulary.ids
    return [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores.get(token, 0))
        if vocabulary.kinds[ids[token]] != CONTROL
        for cut in range(1, min(len(token), MAX_PIECE))
        if token[:cut] in ids and token[cut:] in ids
    ]


def _sentencepiece(vocabulary: Vocabulary, metadata: dict[str, Any]) -> tuple[Tokenizer, JsonObject]:
    rules = _sentencepiece_rules(vocabulary, metadata, usually_adds_space=True)
    return rules, {"vocab": vocabulary.ids, "merges": _merges_by_score(vocabulary, metadata)}


def _sentencepiece_with_merges(vocabulary: Vocabulary, metadata: dict[str, Any]) -> tuple[Tokenizer, JsonObject]:
    """Gemma 4's tokens are spelled as SentencePiece's are, but its file lists the merges. Its scores are dummies."""
    rules = _sentencepiece_rules(vocabulary, metadata, usually_adds_space=False)
    return rules, {"vocab": vocabulary.ids, "merges": list(metadata["tokenizer.ggml.merges"])}


def _sentencepiece_rules(vocabulary: Vocabulary, metadata: dict[str, Any], usually_adds_space: bool) -> Tokenizer:
    unknown = vocabulary.token_at(metadata.get("tokenizer.ggml.unknown_token_id", 0))
    tokenizer = Tokenizer(models.BPE(unk_token=unknown, fuse_unk=True, byte_fallback=True))
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    undoing = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", usually_adds_space):
        steps.append(normalizers.Prepend(SPACE))
        undoing.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Sequence(undoing)
    return tokenizer
