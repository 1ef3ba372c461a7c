"""Ending a suggestion in an editor at a line: at one that leaves the cursor's block, or once time has run out."""

import time
from collections.abc import Callable


class LineLimits:
    """These are llama.cpp's `n_indent` and `t_max_predict_ms`. Neither ever cuts the first line short."""

    def __init__(
        self, min_indent: int = 0, seconds: float | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.min_indent = min_indent
        self.seconds = seconds
        self.clock = clock
        self.began: float | None = None  # When the first token came.
        self.indent: int | None = None  # The blanks so far, while a later line has had nothing else.
        self.reached = False

    def push(self, piece: str) -> str:
        """The part of a token's text that comes before the end."""
        if self.seconds is not None:
            now = self.clock()
            self.began = now if self.began is None else self.began
            self.reached = "\n" in piece and now - self.began > self.seconds
        for position, character in enumerate(piece if self.min_indent else ""):
            if self.indent is not None and character in " \t":
                self.indent += 1
            elif self.indent is not None and self.indent < self.min_indent:
                self.reached = True
                return piece[:position]
            else:
                self.indent = 0 if character == "\n" else None
        return piece
