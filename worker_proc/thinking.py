"""The thinking budget: following a request's thought, and closing it when it has had its tokens.

Where the thought stands follows from the output alone. So the same tokens are forced with drafts, after preemption and
after a crash.
"""

from collections.abc import Callable

from vsgl.protocol.messages import ThinkingBudget


class Thought:
    """It reads the tokens as bytes, since a tag may be one token or several."""

    def __init__(self, budget: ThinkingBudget, bytes_of: Callable[[list[int]], bytes]) -> None:
        self.bytes_of = bytes_of
        self.opening_tag, *self.closing_tags = (tag.encode() for tag in budget.tags)
        self.is_open = budget.is_open
        self.tokens_left = budget.tokens
        self.unforced = list(budget.closing)  # It is empty once no thought can need closing.
        self.recent = b""  # The text in which a tag may be under way.

    @property
    def forced_token(self) -> int | None:
        return self.unforced[0] if self.unforced and self.is_open and self.tokens_left <= 0 else None

    def append(self, token: int) -> None:
        if not self.unforced:
            return
        if token == self.forced_token:  # A grammar may put it off, for example to the end of a character.
            del self.unforced[0]
            return
        text = self.recent + self.bytes_of([token])
        if self.is_open:
            self.tokens_left -= 1
            self.recent = text[-max(map(len, self.closing_tags)) :]
            is_over = any(tag in text for tag in self.closing_tags)
        else:  # A thought comes first or not at all.
            self.recent = text.lstrip()
            self.is_open = self.recent.startswith(self.opening_tag)
            is_over = not self.is_open and not self.opening_tag.startswith(self.recent)
        if is_over:
            self.unforced.clear()
