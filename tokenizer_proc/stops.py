"""Stop strings in streamed text. Text that may turn out to be the start of one is held back."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.held = ""
        self.found = False

    def push(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        text, self.held = self.held + piece, ""
        if hits := [(at + len(stop), at) for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.found = True
            return text[: min(hits)[1]]  # The first to be complete, as it would be a character at a time.
        end = min((_partial_start(text, stop) for stop in self.stops), default=len(text))
        self.held = text[end:]
        return text[:end]


def _partial_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
