"""The tokens with which a model was trained to fill in the middle of a file, found by their spellings."""

from collections.abc import Mapping
from dataclasses import dataclass

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.formats.small_files import TOKENIZER_CONFIG, blaming


@dataclass(frozen=True)
class Spelling:
    """One family's tokens. Each of the first three comes before the part of the file that it is named for."""

    prefix: str
    suffix: str
    middle: str | None  # A family that has none reads the suffix first, and then goes on from the prefix.
    stops: tuple[str, ...] = ()  # Besides the model's EOS and the other tokens here, these end the middle.
    repository: str | None = None
    file: str | None = None


SPELLINGS = {
    "Qwen": Spelling(
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        stops=("<|fim_pad|>", "<|endoftext|>"),
        repository="<|repo_name|>",
        file="<|file_sep|>",
    ),
    "Granite Code": Spelling("<fim_prefix>", "<fim_suffix>", "<fim_middle>", stops=("<fim_pad>", "<|endoftext|>")),
    "DeepSeek-Coder": Spelling(
        "<\uff5cfim\u2581begin\uff5c>",
        "<\uff5cfim\u2581hole\uff5c>",
        "<\uff5cfim\u2581end\uff5c>",
        stops=("<\uff5cend\u2581of\u2581sentence\uff5c>", "<|EOT|>"),
    ),
    "Code Llama": Spelling("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>", stops=("\u2581<EOT>",)),
    "Codestral": Spelling("[PREFIX]", "[SUFFIX]", None, stops=("[MIDDLE]",)),
}


@dataclass(frozen=True)
class InfillTokens:
    """The ids of a `Spelling`."""

    prefix: int
    suffix: int
    middle: int | None
    repository: tuple[int, int] | None  # The tokens that come before a repository's name and before a file's.
    stops: frozenset[int]  # All of the family's tokens, since none of them can be a part of the middle.


def infill_tokens(checkpoint: Checkpoint) -> InfillTokens | None:
    """None if the model cannot fill in the middle. `tokenizer.json` is read only if the config lists no tokens."""
    if checkpoint.spec.diffusion:
        return None
    with blaming(checkpoint.format.origin_of(TOKENIZER_CONFIG)):
        listed = checkpoint.format.read_json(TOKENIZER_CONFIG, optional=True).get("added_tokens_decoder") or {}
        added = {token["content"]: int(index) for index, token in listed.items()}
    return find_infill_tokens(added or checkpoint.added_tokens)


def find_infill_tokens(added: Mapping[str, int]) -> InfillTokens | None:
    """`added` has the id of each of a tokenizer's added tokens."""
    for one in SPELLINGS.values():
        markers = [marker for marker in (one.prefix, one.suffix, one.middle) if marker]
        if not all(marker in added for marker in markers):
            continue
        outer = [added[name] for name in (one.repository, one.file) if name and name in added]
        return InfillTokens(
            prefix=added[one.prefix],
            suffix=added[one.suffix],
            middle=added[one.middle] if one.middle else None,
            repository=(outer[0], outer[1]) if len(outer) == 2 else None,
            stops=frozenset(added[name] for name in (*markers, *one.stops) if name in added).union(outer),
        )
    return None
