"""A request to `/api/embed`, or to the older `/api/embeddings`, as a call to the engine."""

from typing import Any

from pydantic import Field, field_validator

from vsgl.api.embeddings.bodies import PoolingBody, within_limit
from vsgl.protocol.calls import Embed
from vsgl.protocol.durations import Duration


class EmbedBody(PoolingBody):
    input: list[str] = Field(default=[], fail_fast=True)
    dimensions: int = Field(default=0, ge=0, lt=2**31)  # As at Ollama, 0 asks for all.
    keep_alive: Duration | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _as_list_of_texts(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [value] if value else []
        return within_limit(value) if isinstance(value, list) else value

    def call(self, texts: list[str]) -> Embed:
        shared = self.shared_fields(truncates_by_default=True)
        return Embed([*texts], self.dimensions or None, normalize=True, **shared)


class OlderEmbedBody(EmbedBody):
    prompt: str = ""
    normalize: bool = False  # An index that Ollama built through this route has vectors of any length.

    def call(self, texts: list[str]) -> Embed:
        return Embed([*texts], self.dimensions or None, normalize=self.normalize, **self.shared_fields())
