"""A request for embeddings or for scores, as a call to the engine.

OpenAI's API has no way to cut an input that is too long, so the fields for that are those of other servers: vLLM's
`truncate_prompt_tokens`, the `truncate` of TEI, Jina and Ollama, Voyage's `truncation` and Cohere's
`max_tokens_per_doc`.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, field_validator

from vsgl.api.fields.answer_fields import POOLING, one_value, refuse_unhonoured
from vsgl.api.http.bodies import Body
from vsgl.protocol.calls import MAX_INPUTS, Embed, Rerank
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject, abbreviate

Positive = Annotated[int, Field(ge=1, lt=2**31)]
WHOLE_CONTEXT = -1


class PoolingBody(Body):
    timeout: float | None = Field(default=None, gt=0)
    cache_salt: str | None = None
    lora: str | None = None
    truncate: bool | None = Field(default=None, validation_alias=AliasChoices("truncate", "truncation"))
    truncate_prompt_tokens: int | None = Field(default=None, ge=WHOLE_CONTEXT, lt=2**31)
    truncation_side: Literal["left", "right"] | None = Field(
        default=None, validation_alias=AliasChoices("truncation_side", "truncation_direction")
    )

    @classmethod
    def read(cls, fields: JsonObject) -> Self:
        refuse_unhonoured(fields, POOLING, honoured=cls.model_fields)
        return cls(**fields | {"cache_salt": one_value(fields, "cache_salt")})

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _not_zero(cls, value: int | None) -> int | None:
        if value == 0:
            raise ValueError(f"it must be a number of tokens to keep, or {WHOLE_CONTEXT} for the whole context")
        return value

    @field_validator("truncation_side", mode="before")
    @classmethod
    def _in_lower_case(cls, value: Any) -> Any:
        """TEI spells it "Left" or "Right"."""
        return value.lower() if isinstance(value, str) else value

    def shared_fields(self, truncates_by_default: bool = False) -> JsonObject:
        """The fields that both kinds of call have."""
        fills_context = self.truncate_prompt_tokens == WHOLE_CONTEXT
        return {
            "timeout": self.timeout,
            "cache_salt": self.cache_salt,
            "lora": self.lora,
            "truncate": fills_context or (truncates_by_default if self.truncate is None else self.truncate),
            "truncate_to": None if fills_context else self.truncate_prompt_tokens,
            "truncation_side": self.truncation_side,
        }


class EmbeddingBody(PoolingBody):
    input: list[Any] = Field(default=[])  # The engine checks each one.
    input_ids: list[Any] = Field(default=[])
    dimensions: Positive | None = None
    encoding_format: Literal["float", "base64"] = "float"
    normalize: bool | None = Field(
        default=None, validation_alias=AliasChoices("normalize", "normalized", "use_activation")
    )
    embd_normalize: Literal[2] | None = None  # This is how llama.cpp asks for a length of 1.

    @field_validator("input", mode="before")
    @classmethod
    def _as_list_of_texts(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [value]
        if not isinstance(value, list) or not value:
            raise ValueError(f"it must be a text or a list of texts; got {abbreviate(value)}")
        if any(isinstance(one, int | list) for one in value):
            raise ValueError(
                "it has token ids, which OpenAI's clients make with OpenAI's tokenizer; give LangChain's "
                "OpenAIEmbeddings check_embedding_ctx_length=False, or send this model's own ids as input_ids"
            )
        return within_limit(value)

    @field_validator("input_ids", mode="before")
    @classmethod
    def _as_lists_of_ids(cls, value: Any) -> Any:
        match value:
            case [int(), *_]:
                return [value]
            case [_, *_] if all(isinstance(one, list) for one in value):
                return within_limit(value)
        raise ValueError(f"it must be token ids, or a list of lists of them; got {abbreviate(value)}")

    def call(self) -> Embed:
        if bool(self.input) == bool(self.input_ids):
            raise InvalidRequestError("give either input or input_ids")
        normalize = True if self.embd_normalize else self.normalize
        return Embed(self.input or self.input_ids, self.dimensions, normalize=normalize, **self.shared_fields())


class RerankBody(PoolingBody):
    query: str
    documents: list[str] = Field(fail_fast=True)
    instruction: str | None = None
    top_n: int = Field(default=0, ge=0)  # As at vLLM, 0 asks for all.
    return_documents: bool = False
    max_tokens_per_doc: int | None = Field(default=None, ge=0, lt=2**31)  # As at vLLM, 0 sets no limit.

    @field_validator("documents", mode="before")
    @classmethod
    def _as_texts(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        return [one.get("text", one) if isinstance(one, dict) else one for one in within_limit(value)]

    def call(self, usual_document_tokens: int | None) -> Rerank:
        """Cohere never refuses a long document. So one that is still too long at its limit is cut to fit."""
        tokens = self.max_tokens_per_doc
        if tokens is None and self.truncate is not False:
            tokens = usual_document_tokens
        shared = self.shared_fields(truncates_by_default=bool(tokens))
        return Rerank(self.query, self.documents, self.instruction, document_tokens=tokens or None, **shared)


def within_limit(inputs: list[Any]) -> list[Any]:
    if len(inputs) > MAX_INPUTS:
        raise ValueError(f"{len(inputs):,} were given, and the limit is {MAX_INPUTS:,}; send them in several requests")
    return inputs
