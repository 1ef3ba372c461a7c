"""How long an idle engine is kept, written as Ollama's `keep_alive` is."""

import math
import re
from contextlib import suppress
from typing import Annotated

from pydantic import BeforeValidator, Field

from vsgl.protocol.validation import abbreviate

UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
PART = re.compile(rf"(\d+\.?\d*|\.\d+)({'|'.join(UNITS)})")
MAX_CHARACTERS = 64
FOREVER_FROM = 1e9  # This many seconds are over 30 years, and a date for much more could not be written.


def read_duration(value: object) -> float:
    """The seconds of a number, or of a text such as 1h30m. A negative one means for ever."""
    seconds = math.nan
    if isinstance(value, str) and len(value) <= MAX_CHARACTERS:
        text = value.strip().removeprefix("-")
        with suppress(ValueError):
            seconds = float(value)
        if text and not PART.sub("", text):
            seconds = sum(float(number) * UNITS[unit] for number, unit in PART.findall(text))
            seconds *= -1 if "-" in value else 1
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = max(min(value, FOREVER_FROM), -1)
    if math.isnan(seconds):
        raise ValueError(f"it must be seconds, a time such as 30m or 1h30m, or -1 for ever; got {abbreviate(value)}")
    return seconds if 0 <= seconds < FOREVER_FROM else math.inf


Duration = Annotated[float, Field(allow_inf_nan=True), BeforeValidator(read_duration)]
