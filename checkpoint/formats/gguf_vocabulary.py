"""A GGUF file's tokens, spelled as the model's own tokenizer spells them."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from vsgl.protocol.validation import JsonObject

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)  # The types of a token.
ADDED_TYPES = (UNKNOWN, CONTROL, USER_DEFINED)  # These are matched whole, before the text is split.
SPACE = "\u2581"  # SentencePiece spells a space so.
CONTINUATION = "##"  # WordPiece puts this before a piece that does not start a word.
# These are special in Gemma 3's own tokenizer, though the converter may call them user-defined.
ALWAYS_SPECIAL = ("<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>")


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    kinds: list[int]
    normalizes_added: bool  # Whether a token that a user has added is looked for in the normalised text.

    @classmethod
    def read(cls, metadata: dict[str, Any]) -> Self:
        model = metadata["tokenizer.ggml.model"]
        tokens = list(metadata["tokenizer.ggml.tokens"])
        kinds = list(metadata.get("tokenizer.ggml.token_type") or [NORMAL] * len(tokens))
        if len(kinds) != len(tokens):
            raise ValueError(f"the tokenizer has {len(tokens):,} tokens, but {len(kinds):,} token types")
        if model == "bert":
            tokens = list(map(_as_word_piece, tokens, kinds))
        mask = metadata.get("tokenizer.ggml.mask_token_id", -1)
        if model == "t5" and 0 <= mask < len(tokens) and kinds[mask] == UNUSED:
            # XLM-RoBERTa's mask is not in the SentencePiece model, so the converter leaves a filler in its place.
            tokens[mask] = "<mask>"
            kinds[mask] = CONTROL
        return cls(tokens, kinds, normalizes_added=model == "bert")

    @cached_property
    def ids(self) -> dict[str, int]:
        """The unused tokens at the end are left out. They only pad the vocabulary to the size of the embedding."""
        size = len(self.tokens)
        while size and self.kinds[size - 1] == UNUSED:
            size -= 1
        ids: dict[str, int] = {}
        for index, token in enumerate(self.tokens[:size]):  # Every id needs a spelling of its own.
            ids[f"[DUPLICATE{index}]" if token in ids else token] = index
        return ids

    @property
    def added(self) -> dict[int, JsonObject]:
        return {
            index: {
                "content": token,
                "special": self.kinds[index] != USER_DEFINED or token in ALWAYS_SPECIAL,
                "normalized": self.kinds[index] == USER_DEFINED and self.normalizes_added,
                **dict.fromkeys(["single_word", "lstrip", "rstrip"], False),
            }
            for token, index in self.ids.items()
            if token and self.kinds[index] in ADDED_TYPES
        }

    def token_at(self, index: int) -> str:
        if not 0 <= index < len(self.tokens):
            raise ValueError(f"a special token has the id {index}, but the tokenizer has {len(self.tokens):,} tokens")
        return self.tokens[index]


def _as_word_piece(token: str, kind: int) -> str:
    """The converter marks the pieces that start a word, with a space, where WordPiece marks the others.

    It leaves special tokens as they are. Older converters, and Ollama's, leave all that are in brackets.
    """
    if token.startswith(SPACE) and token != SPACE:
        return token[1:]
    return token if kind != NORMAL or re.fullmatch(r"\[.+\]", token) else CONTINUATION + token
