"""`SamplingParams`: how a request's tokens are chosen, and when the request ends."""

from collections.abc import Sized
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from vsgl.protocol.limits import parse_json
from vsgl.protocol.validation import Validated

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LISTED_TOKENS = 1024
MAX_BLOCK_LENGTH = 1024
MAX_SALT_CHARACTERS = 1024
NO_LIMIT = 2**63 - 1  # As `max_tokens`, this asks for all that fit, whatever the defaults say.

Integer = Annotated[int, Field(ge=-(2**63), lt=2**64)]  # This is the range that msgpack can carry.
Count = Annotated[int, Field(ge=0, lt=2**63)]
Limit = Annotated[Count, BeforeValidator(lambda value: NO_LIMIT if value == -1 else value)]  # As in llama.cpp.
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class SamplingDefaults(Validated):
    """The fields for which a server or a model may have defaults."""

    max_tokens: Limit | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_k: int | None = Field(default=None, ge=-1, lt=2**64)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, gt=0)
    # That penalty counts this many of the last tokens. As in llama.cpp, -1 is all of them.
    repeat_last_n: int | None = Field(default=None, ge=-1, lt=2**63)


class SamplingParams(SamplingDefaults):
    """A field that is left unset comes from the server's defaults, then from the model's, or else has no effect."""

    min_tokens: Count = 0
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    seed: Integer | None = None
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: dict[Integer, Annotated[float, Field(ge=-100, le=100)]] = Field(default={})
    stop: list[StopString] | str = Field(default=[])
    stop_token_ids: list[Integer] = Field(default=[])
    ignore_eos: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    json_schema: dict[str, Any] | None = None
    strict_schema: bool = True  # If false, the parts of `json_schema` that cannot be enforced are skipped.
    regex: str | None = None
    grammar: str | None = None  # In Lark or in GBNF.
    thinking_budget: Limit | None = None
    cache_salt: str | None = Field(default=None, max_length=MAX_SALT_CHARACTERS)
    lora: str | None = None  # The name of an adapter. An empty one asks for the base model.
    # The last three are for diffusion models.
    block_length: int | None = Field(default=None, ge=1, le=MAX_BLOCK_LENGTH)
    steps_per_block: int | None = Field(default=None, ge=1, lt=2**31)
    confidence_threshold: float | None = Field(default=None, ge=0, le=1)

    @field_validator("seed")
    @classmethod
    def _minus_one_is_random(cls, seed: int | None) -> int | None:
        """The clients of llama.cpp and vLLM send it for that."""
        return None if seed == -1 else seed

    @field_validator("json_schema", mode="before")
    @classmethod
    def _read_json_text(cls, value: Any) -> Any:
        try:
            return parse_json(value.encode(errors="surrogatepass")) if isinstance(value, str) else value
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    @field_validator("stop", "stop_token_ids", "logit_bias", mode="before")
    @classmethod
    def _check_length(cls, value: Any, info: ValidationInfo) -> Any:
        """Count the entries before they are validated, so that a huge list is refused quickly."""
        if info.field_name == "stop" and isinstance(value, str):
            return [value] if value else []
        limit = MAX_STOP_STRINGS if info.field_name == "stop" else MAX_LISTED_TOKENS
        if isinstance(value, Sized) and len(value) > limit:
            raise ValueError(f"{len(value):,} were given, and the limit is {limit:,}")
        return value
