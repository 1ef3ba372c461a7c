"""Indexing the vocabulary for llguidance, which every start and restart of a worker waits for.

Given `tokenizer.json`, llguidance loads a whole tokenizer, merges and all. It would use that only to force text, which
vsgl's grammars turn off. So a byte-level vocabulary, as the large ones are, is handed over as each token's bytes. That
takes half of the time, and much less memory. llguidance reads any other kind of tokenizer itself.
"""

import codecs
from pathlib import Path

from llguidance import LLTokenizer, TokenizerWrapper
from pydantic import BaseModel, ValidationError

from vsgl.checkpoint.formats.byte_level import BYTES
from vsgl.protocol.validation import JsonObject

# A mask skips the tokens of a slice where the grammar allows them all. Each slice is another copy of much of the index,
# and this one, of the tokens that can lie inside a JSON string, is the one that counts.
SLICES = [r'[^"\\\x00-\x1F\x7F]{1,30}']
SPECIAL = b"\xff"  # llguidance's mark on a token that no text can match.
BYTE_OF_CODE_POINT = {ord(letter): byte for letter, byte in BYTES.items()}


class _AddedToken(BaseModel):
    content: str
    special: bool


class _Model(BaseModel):
    vocab: dict[str, int]


class _TokenizerFile(BaseModel):
    model: _Model
    added_tokens: list[_AddedToken]
    decoder: JsonObject


def index_vocabulary(path: Path, eos: list[int] | int | None) -> LLTokenizer:
    """Raises OSError or ValueError if llguidance cannot constrain the tokenizer in this file."""
    text = path.read_bytes()
    # Only its own reader can guess an EOS.
    if eos is None or (tokens := _byte_level_tokens(text)) is None:
        return LLTokenizer(text.decode(), eos_token=eos, slices=SLICES)
    greedy = _GreedyTokenizer(tokens)
    greedy.index = LLTokenizer(TokenizerWrapper(greedy), eos_token=eos, slices=SLICES)
    tokens.clear()  # The index has its own copy, and keeps the wrapper alive.
    return greedy.index


class _GreedyTokenizer:
    """What a `TokenizerWrapper` wraps."""

    index: LLTokenizer
    eos_token_id = 0  # `LLTokenizer` is given the real ones.
    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens = tokens

    def __call__(self, text: str) -> list[int]:
        return self.index.greedy_tokenize(text)


def _byte_level_tokens(text: bytes) -> list[bytes] | None:
    """Each token's bytes as llguidance would read them, or None if this is no plain byte-level tokenizer."""
    try:
        file = _TokenizerFile.model_validate_json(text)
    except ValidationError:
        return None
    ids = file.model.vocab
    for added in file.added_tokens:
        ids.setdefault(added.content, len(ids))
    if file.decoder.get("type") != "ByteLevel" or sorted(ids.values()) != list(range(len(ids))):
        return None
    tokens = [_bytes_of(spelling) for spelling in sorted(ids, key=ids.__getitem__)]
    for added in file.added_tokens:
        spelling = added.content
        if added.special or (spelling.startswith("<") and spelling.endswith(">")):
            tokens[ids[spelling]] = SPECIAL + spelling.encode()
        else:
            tokens[ids[spelling]] = _bytes_of(spelling) or spelling.encode()
    return tokens


def _bytes_of(spelling: str) -> bytes:
    """This is empty if a letter stands for no byte."""
    try:
        return codecs.charmap_encode(spelling, "strict", BYTE_OF_CODE_POINT)[0]
    except UnicodeEncodeError:
        return b""
