"""A checkpoint's tokenizer: text to token ids and back, and the name of a token in logprobs."""

import re
from collections.abc import Container, Iterable
from itertools import accumulate, groupby
from typing import Any, cast

import tokenizers
from tokenizers import pre_tokenizers
from transformers import PreTrainedTokenizerFast  # Unlike AutoTokenizer, this does not import torch.

from vsgl.checkpoint.checkpoint import TOKENIZER, Checkpoint
from vsgl.checkpoint.formats.byte_level import BYTES
from vsgl.checkpoint.formats.small_files import TOKENIZER_CONFIG
from vsgl.protocol.errors import ModelLoadError
from vsgl.protocol.outputs import Logprob
from vsgl.tokenizer_proc.chat.image_parts import BLIND, Sight
from vsgl.tokenizer_proc.chat.template import ChatTemplate

REPLACEMENT = "\ufffd"  # Bytes decode to this while they are not, or not yet, a whole character.
PIECE_CHARACTERS = 2**15
SENTENCEPIECE_SPACE = "\u2581"
LONER = "\u263a"  # No token joins this character to the next one.
PROCESSOR_TEMPLATE = "chat_template.json"
OLD_TOKEN_FILES = ("special_tokens_map.json", "added_tokens.json")


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, sight: Sight = BLIND) -> None:
        if not (checkpoint.folder / TOKENIZER).exists():
            raise ModelLoadError(f"{checkpoint.origin} has no {TOKENIZER}")
        try:
            hf_tokenizer = PreTrainedTokenizerFast.from_pretrained(checkpoint.folder, **_load_options(checkpoint))
        except Exception as error:  # The Rust library raises plain Exceptions.
            raise ModelLoadError(f"cannot load the tokenizer in {checkpoint.origin}: {error}") from None
        _split_as_transformers_does(hf_tokenizer.backend_tokenizer, checkpoint)
        if sight.sees or not hf_tokenizer.chat_template:
            hf_tokenizer.chat_template = _processors_template(checkpoint) or hf_tokenizer.chat_template
        self.template = ChatTemplate(hf_tokenizer, sight)
        self.special_tokens = self.template.special_tokens
        self._backend = hf_tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.size: int = self._backend.get_vocab_size()
        self.eos_id = cast(int | None, hf_tokenizer.eos_token_id)
        chat_format = self.template.format
        self.tag_ids = self._ids_of(chat_format.tags)
        self.marks = {self.tag_ids[spelling]: mark for mark, spelling in chat_format.marks.items()}  # By token id.
        self.chat_stop_ids = set(self._ids_of(chat_format.stops).values())
        added = self._backend.get_added_tokens_decoder()
        boundary_ids = set(self._ids_of(chat_format.boundaries).values())
        special_ids = boundary_ids.union(index for index, token in added.items() if token.special)
        self.special_ids = special_ids.difference(self.tag_ids.values())
        self._boundary_ids = self.special_ids | boundary_ids
        self.added_ids: dict[str, int] = {token.content: index for index, token in added.items()}
        # The tokenizer puts these around every text, as Llama's does a BOS and an embedder's an EOS.
        sample = self._backend.encode("a")
        own = [position for position, text in enumerate(sample.sequence_ids) if text is not None] or [0]
        self.opening_ids: list[int] = sample.ids[: own[0]]
        self.closing_ids: list[int] = sample.ids[own[-1] + 1 :]
        self._lead_in = self.encode("a", add_special_tokens=False)
        self._lead_in_length = len(self.decode(self._lead_in))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch call releases the GIL, so that streams go on while a long prompt is tokenized.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return cast(list[int], encoding.ids)

    def encode_pair(self, first: str, second: str) -> tokenizers.Encoding:
        return cast(tokenizers.Encoding, self._backend.encode(first, second))

    def has_more_tokens(self, text: str, limit: int) -> bool:
        """Count a piece at a time, and stop at the limit. A huge text would take seconds and gigabytes in one go."""
        if 4 * len(text) <= limit:  # A character has four bytes at most, and a token has at least one.
            return False
        counts = (
            len(self.encode(text[start : start + PIECE_CHARACTERS])) for start in range(0, len(text), PIECE_CHARACTERS)
        )
        return any(total > limit for total in accumulate(counts))

    def decode_long(self, ids: list[int]) -> str:
        """This is `decode`, but it releases the GIL."""
        return cast(str, self._backend.decode_batch([ids], skip_special_tokens=False)[0])

    def decode(self, ids: list[int]) -> str:
        return cast(str, self._backend.decode(ids, skip_special_tokens=False))

    def last_turn(self, text: str, ids: list[int]) -> str:
        """The end of a prompt, after its last special token or boundary, with each marker as its mark."""
        start = next((place for place in range(len(ids), 0, -1) if ids[place - 1] in self._boundary_ids), 0)
        if not self.marks:
            return text.rpartition(self.decode([ids[start - 1]]))[2] if start else text
        runs = groupby(ids[start:], self.marks.get)
        return "".join(mark or self.decode_long(list(run)) for mark, run in runs)

    def logprob(self, token: int, logprob: float | None, top: list[Logprob] | None = None) -> Logprob:
        # SentencePiece drops the space at the start of a text, so the token is decoded after another one.
        text = self.decode([*self._lead_in, token])[self._lead_in_length :]
        partial_bytes = self._bytes_of(token) if REPLACEMENT in text else None
        return Logprob(token, text, logprob, top or [], partial_bytes, token in self.special_ids)

    def _ids_of(self, spellings: Iterable[str]) -> dict[str, int]:
        return {one: token for one in spellings if (token := self._backend.token_to_id(one)) is not None}

    def _bytes_of(self, token: int) -> list[int] | None:
        spelling = self._backend.id_to_token(token)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling):  # This is how SentencePiece spells a byte.
            return [int(byte[1], 16)]
        return [BYTES[letter] for letter in spelling] if set(spelling) <= BYTES.keys() else None


class PlainTokenizer:
    """It shares a tokenizer's vocabulary, but reads the special tokens and those in `without` as ordinary text."""

    def __init__(self, tokenizer: Tokenizer, without: Container[int]) -> None:
        whole = tokenizer._backend
        self._backend = tokenizers.Tokenizer(whole.model)
        self._backend.normalizer = whole.normalizer
        self._backend.pre_tokenizer = whole.pre_tokenizer
        added = whole.get_added_tokens_decoder()
        if isinstance(whole.model, tokenizers.models.Unigram):
            spellings = [token.content for token in added.values() if token.special]
            self._backend.pre_tokenizer = _splitting(whole.pre_tokenizer, spellings)
        kept = {index: token for index, token in added.items() if not token.special and index not in without}
        self._backend.add_tokens(list(kept.values()))
        self._real_ids = {self._backend.token_to_id(token.content): index for index, token in kept.items()}
        self._adds_space = "".join(self._backend.encode("a").tokens).startswith(SENTENCEPIECE_SPACE)

    def encode(self, text: str) -> list[int]:
        (encoding,) = self._backend.encode_batch_fast([text])
        return [self._real_ids.get(token, token) for token in encoding.ids]

    def encode_continuation(self, text: str) -> list[int]:
        """This is `encode` without the space that SentencePiece puts at the start of a text."""
        return self.encode(LONER + text)[len(self.encode(LONER)) :] if self._adds_space else self.encode(text)


def _processors_template(checkpoint: Checkpoint) -> Any:
    """The template of a model that can see may be in a file that only transformers' processors read.

    A Jinja file comes before it, since that is also where --chat-template is pinned.
    """
    if (checkpoint.folder / "chat_template.jinja").exists() or not (checkpoint.folder / PROCESSOR_TEMPLATE).exists():
        return None
    return checkpoint.format.read_json(PROCESSOR_TEMPLATE).get("chat_template")


def _splitting(own: pre_tokenizers.PreTokenizer | None, spellings: list[str]) -> pre_tokenizers.PreTokenizer:
    """A Unigram model has the special tokens among its pieces, so it would find them in a word that is left whole."""
    firsts = "|".join(f"{re.escape(spelling[0])}(?={re.escape(spelling[1:])})" for spelling in spellings)
    split = pre_tokenizers.Split(tokenizers.Regex(firsts or "(?!)"), "merged_with_previous")
    return pre_tokenizers.Sequence([own, split] if own else [split])


def _split_as_transformers_does(backend: tokenizers.Tokenizer, checkpoint: Checkpoint) -> None:
    """transformers' class for XLM-RoBERTa splits at white space, whatever the file says, so a last blank is lost."""
    named = checkpoint.format.read_json(TOKENIZER_CONFIG, optional=True).get("tokenizer_class")
    if str(named).startswith("XLMRobertaTokenizer"):
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])


def _load_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """Unless it is given a list of added tokens, transformers parses all of `tokenizer.json` a second time for them.

    The tokenizer has those already. So the list can be empty, unless the config or an older file has more to add.
    """
    is_listed = "added_tokens_decoder" in checkpoint.format.read_json(TOKENIZER_CONFIG, optional=True)
    has_old_files = any((checkpoint.folder / name).exists() for name in OLD_TOKEN_FILES)
    return {} if is_listed or has_old_files else {"added_tokens_decoder": {}}
