"""Fitting an input to embed, or a pair to score, into a number of tokens.

The tokens that a tokenizer puts around a text always stay, since a model is often read at one of them. Only about as
much of a text is tokenized as can be kept, so a huge one costs little.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from vsgl.protocol.errors import PROMPT_TOO_LONG, InvalidRequestError
from vsgl.tokenizer_proc.inputs.limits import encode_within

COUNTED_PAST_CONTEXT = 2**12  # An input that is too long is counted only this far, for the error's sake.
ADVICE = "or set truncate to have it cut"

Encode = Callable[[str], list[int]]


@contextmanager
def naming(name: str) -> Iterator[None]:
    """A refusal says which of a request's texts it is about."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{name}: {error}") from None


@dataclass(frozen=True)
class Truncation:
    """How one request's inputs are cut."""

    context: int  # The most tokens that the engine takes.
    limit: int | None  # An input is cut to this many. If that is None, one that is too long will be refused.
    keeps_end: bool

    def room(self, others: int) -> int | None:
        """How many tokens of text fit beside so many others."""
        if self.limit is None:
            return None
        if others >= self.limit:
            raise InvalidRequestError(
                f"it cannot be cut to {self.limit:,} tokens, since the {others:,} that go around it leave no room"
            )
        return self.limit - others

    def encode(self, encode: Encode, text: str, room: int | None) -> list[int]:
        """The tokens of a text, or as many of them as there is room for."""
        counted = self.context + COUNTED_PAST_CONTEXT
        wanted = counted if room is None else min(room, counted)
        ids, has_more = encode_within(encode, text, wanted, self.keeps_end)
        if has_more and len(ids) < wanted:  # It is nearly all blanks, or words that the tokenizer does not know.
            raise InvalidRequestError(
                f"prompt has {len(text):,} characters, far more than fit in the context of {self.context:,} tokens; "
                f"shorten it ({PROMPT_TOO_LONG})"
            )
        if has_more and room is None:
            raise InvalidRequestError(
                f"prompt has over {counted:,} tokens but the context holds {self.context:,}; "
                f"shorten it ({PROMPT_TOO_LONG}), {ADVICE}"
            )
        return ids

    def cut(self, ids: list[int], room: int) -> list[int]:
        return ids[max(0, len(ids) - room) :] if self.keeps_end else ids[:room]

    def cut_between(self, opening: list[int], ids: list[int], closing: list[int]) -> list[int]:
        """Cut ids that a client has made, which may or may not have the tokenizer's own at their ends."""
        opening = opening if ids[: len(opening)] == opening else []
        closing = closing if ids[len(ids) - len(closing) :] == closing else []
        room = self.room(len(opening) + len(closing))
        if room is None or len(ids) <= len(opening) + room + len(closing):
            return ids
        return [*opening, *self.cut(ids[len(opening) : len(ids) - len(closing)], room), *closing]

    def cut_pair(self, first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
        """The longer text loses tokens until both are as long, and then both do, as in transformers."""
        for_shorter = min(len(first), len(second), room // 2)
        for_first = for_shorter if len(first) <= len(second) else room - for_shorter
        return self.cut(first, for_first), self.cut(second, room - for_first)
