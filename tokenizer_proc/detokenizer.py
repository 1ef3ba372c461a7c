"""Incremental detokenization: turning tokens into text one at a time, and finding stop strings in that text.

Both hold text back until it is certain: part of a character, or what may be the start of a stop string.
"""

from collections.abc import Sequence

from vsgl.tokenizer_proc.tokenizer import REPLACEMENT, Tokenizer

CONTEXT_TOKENS = 8  # How many tokens are kept when the window is cut. A character spans four at most.
MAX_WINDOW = 64


class Detokenizer:
    """A token's text can depend on the tokens before it, so each step decodes a short window of recent tokens.

    `tokenizers` has `DecodeStream` for this, but that cannot give up what it holds when the output ends, and it takes
    quadratic time over a run of bytes that are not text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], with_marks: bool = False) -> None:
        """If `with_marks`, a chat format's markers are given as their marks, for its parser."""
        self.tokenizer = tokenizer
        self.marks = tokenizer.marks if with_marks else {}
        self.window = self._tail(prompt)
        # If the prompt ends in the middle of a character, the output must not complete that character.
        if tokenizer.decode(self.window).endswith(REPLACEMENT):
            self.window = []
        self.released = len(tokenizer.decode(self.window))  # How much of the window's text has been given out.

    def push(self, token: int) -> str:
        """The whole characters that this token adds."""
        if token in self.tokenizer.special_ids or token >= self.tokenizer.size:
            return ""
        self.window.append(token)
        text = self.tokenizer.decode(self.window)
        end = len(text.rstrip(REPLACEMENT))
        if len(self.window) >= MAX_WINDOW:  # In a long run of bytes that are not text, only the last three can change.
            end = max(end, len(text) - 3)
        piece = text[self.released : end]
        self.released = max(self.released, end)
        held = len(text) - self.released
        if len(self.window) >= (MAX_WINDOW if held else 2 * CONTEXT_TOKENS):
            self.window = self._tail(self.window)
            self.released = max(0, len(self.tokenizer.decode(self.window)) - held)
        return piece.removesuffix(self.tokenizer.decode([token])) + self.marks[token] if token in self.marks else piece

    def flush(self) -> str:
        """What is still held back, when no token will follow."""
        return self.tokenizer.decode(self.window)[self.released :]

    def _tail(self, tokens: list[int]) -> list[int]:
        """The last few tokens, beginning at the start of a character if that is possible."""
        tails = [tokens[-count:] for count in range(CONTEXT_TOKENS, CONTEXT_TOKENS + 4)]
        return next((tail for tail in tails if not self.tokenizer.decode(tail).startswith(REPLACEMENT)), tails[0])


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.held = ""
        self.starts = [0] * len(stops)  # For each stop string, where in `held` a match could still begin.
        self.found: str | None = None

    def push(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        text = self.held + piece
        self.held = ""
        found_at = map(text.find, self.stops, self.starts)
        matches = [(start + len(stop), start) for stop, start in zip(self.stops, found_at, strict=True) if start >= 0]
        if matches:
            # The match that ends first wins, as it would if the text came a character at a time.
            end, start = min(matches)
            self.found = text[start:end]
            return text[:start]
        starts = [_partial_match_start(text, stop, start) for stop, start in zip(self.stops, self.starts, strict=True)]
        end = min(starts, default=len(text))
        self.starts = [start - end for start in starts]
        self.held = text[end:]
        return text[:end]

    def release(self) -> str:
        """Give up the text that is held, since nothing that follows can complete a stop string."""
        held = self.held
        self.held = ""
        self.starts = [0] * len(self.stops)
        return held


def _partial_match_start(text: str, stop: str, earliest: int) -> int:
    """The first index, from `earliest` on, at which the rest of `text` is a prefix of `stop`, or else its length."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
