"""How a request's tokens are chosen, and when it ends."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from vsgl.protocol.checked import Checked

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LISTED_TOKENS = 1024

Integer = Annotated[int, Field(ge=-(2**63), lt=2**64)]  # What msgpack can carry.
Count = Annotated[int, Field(ge=0, lt=2**63)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class SamplingParams(Checked):
    """What is left unset comes from the model's `generation_config.json`, or else has no effect."""

    max_tokens: Count | None = None
    min_tokens: Count = 0
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(default=None, ge=0)
    top_k: int | None = Field(default=None, ge=-1, lt=2**64)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    seed: Integer | None = None
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, gt=0)
    logit_bias: dict[Integer, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=MAX_LISTED_TOKENS
    )
    stop: list[StopString] | str = Field(default=[])
    stop_token_ids: list[Integer] = Field(default=[], max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stop_strings(cls, stop: Any) -> Any:
        if isinstance(stop, str):
            return [stop] if stop else []
        if isinstance(stop, list | tuple) and len(stop) > MAX_STOP_STRINGS:
            raise ValueError(f"{len(stop)} strings were given, and the limit is {MAX_STOP_STRINGS}")
        return stop
