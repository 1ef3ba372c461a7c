"""Keeping what a client wrote as text, even where it spells a special token such as `<|im_end|>`.

A template joins its own special tokens and the client's text into one string, in which the two look alike. So the
client's text is escaped before the template runs, and only the spellings that are left afterwards become tokens.
Otherwise a file that an agent reads could end its turn and forge a system message.
"""

import re
import secrets
from collections.abc import Container, Iterable
from itertools import groupby
from typing import Any

import tokenizers

# An escaped character is this word and its code. Letters and digits pass unchanged through a template's filters.
ESCAPE = f"q{secrets.token_hex(6)}"
ESCAPED = re.compile(f"{ESCAPE}([0-9a-f]{{6}})")


def unescape(text: str) -> str:
    while found := ESCAPED.search(text):
        text = text.replace(found[0], chr(int(found[1], 16)))
    return text


class SpecialTokens:
    def __init__(self, backend: tokenizers.Tokenizer, reserved_ids: Container[int | None] = ()) -> None:
        """The added tokens in `reserved_ids` count as special, even if the tokenizer does not mark them so."""
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        spellings = sorted(token.content for index, token in added.items() if token.special or index in reserved_ids)
        self._pattern = re.compile(_any_of(spellings) if spellings else "(?!)")
        self._all_spellings = "\0".join(spellings)
        self._longest = max(map(len, spellings), default=0)
        firsts, lasts = (re.escape("\0" + "".join({spelling[end] for spelling in spellings})) for end in (0, -1))
        self._head = re.compile(f"[^{lasts}]*[{lasts}]?")
        self._tail = re.compile(rf"[{firsts}][^{firsts}]*\Z")

        # This tokenizer shares the model's vocabulary, but knows each special token only by a name that no client has.
        secret = secrets.token_hex(16)
        self._aliases = {spelling: f"<{secret}{number}>" for number, spelling in enumerate(spellings)}
        self._aliased = aliased = tokenizers.Tokenizer(backend.model)
        aliased.normalizer = backend.normalizer
        aliased.pre_tokenizer = backend.pre_tokenizer
        renamed = {index: self._renamed(token) for index, token in added.items()}
        aliased.add_tokens(list(renamed.values()))
        self._real_ids = {aliased.token_to_id(token.content): index for index, token in renamed.items()}

    def escape(self, value: Any) -> Any:
        """A copy of plain data, in which no text can become a special token or a part of one."""
        match value:
            case None | int() | float():
                return value
            case list():
                return [self.escape(item) for item in value]
            case dict():
                return {self.escape(key): self.escape(item) for key, item in value.items()}
        return self._escape_text(str(value))

    def encode(self, escaped: str) -> list[int]:
        """The ids of a template's output. Without an escaped spelling in it, they are the tokenizer's usual ones."""
        text = unescape(escaped)
        if text == escaped or self._count(text) == self._count(escaped):
            return _encode(self._backend, text)
        aliased = unescape(self._pattern.sub(lambda found: self._aliases[found[0]], escaped))
        return [self._real_ids.get(token, token) for token in _encode(self._aliased, aliased)]

    def _escape_text(self, text: str) -> str:
        position = 0
        while found := self._pattern.search(text, position):
            text = text.replace(found[0], _escape_first(found[0]))
            position = found.start()
        # A template may complete a spelling, as one that writes "<" + key + ">" would with the key "|im_end|".
        head = self._head.match(text.lstrip()[: self._longest])
        if head and self._is_part_of_a_spelling(head[0]):
            text = text.replace(head[0], _escape_first(head[0]), 1)
        tail = self._tail.search(text.rstrip()[-self._longest :])
        if tail and self._is_part_of_a_spelling(tail[0]):
            text = _escape_first(tail[0]).join(text.rsplit(tail[0], 1))
        return text

    def _is_part_of_a_spelling(self, piece: str) -> bool:
        """A plain word does not count. Templates compare roles and types with words such as "user" and "object"."""
        return not re.fullmatch(r"\w*", piece) and "\0" not in piece and piece in self._all_spellings

    def _count(self, text: str) -> int:
        return sum(1 for _ in self._pattern.finditer(text))

    def _renamed(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        if token.content not in self._aliases:
            return token
        alias = self._aliases[token.content]
        return tokenizers.AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)


def _encode(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    (encoding,) = backend.encode_batch_fast([text], add_special_tokens=False)  # A template writes its own.
    return encoding.ids


def _escape_first(text: str) -> str:
    return f"{ESCAPE}{ord(text[0]):06x}{text[1:]}"


def _any_of(words: Iterable[str]) -> str:
    """A regex for the longest of some sorted words. It is a trie, since some models have a thousand special tokens."""
    groups = [(first, [word[1:] for word in group]) for first, group in groupby(words, lambda word: word[:1])]
    options = [re.escape(first) + _any_of(rests) if first else "" for first, rests in reversed(groups)]
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"
