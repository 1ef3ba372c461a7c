"""Which layers have a sliding window, as `config.json` and a GGUF header say it."""

from typing import Final, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

from vsgl.checkpoint.formats.gguf_header import GgufHeader
from vsgl.protocol.validation import JsonObject

SLIDING: Final = "sliding_attention"
FULL: Final = "full_attention"
GGUF_WINDOW_KEYS = ("attention.sliding_window", "attention.sliding_window_pattern")


class WindowConfig(BaseModel):
    """A family adds its own keys to these, and gives its defaults."""

    model_config = ConfigDict(frozen=True)

    sliding_window: PositiveInt
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] = ()
    sliding_window_pattern: PositiveInt  # Without `layer_types`, the last of each so many layers has no window.

    def windows(self, layers: int) -> list[int | None]:
        usual = [SLIDING if (number + 1) % self.sliding_window_pattern else FULL for number in range(layers)]
        if len(kinds := self.layer_types or usual) != layers:
            raise ValueError(f"layer_types has {len(kinds)} entries, but num_hidden_layers is {layers}")
        return [self.sliding_window if kind == SLIDING else None for kind in kinds]

    def others_in(self, raw: JsonObject) -> JsonObject:
        """The keys of a config that are not read here."""
        read = {*type(self).model_fields, "_sliding_window_pattern"}
        return {key: value for key, value in raw.items() if key not in read}


def gguf_windows(header: GgufHeader) -> JsonObject:
    """The pattern may be a period, or say for each layer whether it has the window."""
    window, pattern = map(header.optional, GGUF_WINDOW_KEYS)
    if not window:
        return {"sliding_window_pattern": 1}
    if isinstance(pattern, list):
        return {"sliding_window": window, "layer_types": [SLIDING if one else FULL for one in pattern]}
    return {"sliding_window": window, "sliding_window_pattern": pattern}
