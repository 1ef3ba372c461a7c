"""Times as Ollama writes them: a moment in RFC 3339, and a duration in nanoseconds."""

import time
from datetime import UTC, datetime

from vsgl.protocol.validation import JsonObject


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def nanoseconds(seconds: float) -> int:
    """It is never 0, since front ends divide by it."""
    return max(1, round(seconds * 1e9))


class Stopwatch:
    """It starts when a request has been read, and is told when the request has its engine."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.load_seconds = 0.0

    def on_loaded(self) -> None:
        self.load_seconds = time.monotonic() - self.started

    def durations(self) -> JsonObject:
        total_seconds = time.monotonic() - self.started
        return {"total_duration": nanoseconds(total_seconds), "load_duration": nanoseconds(self.load_seconds)}
