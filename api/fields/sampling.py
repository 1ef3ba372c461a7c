"""The fields that say how to generate and how to think, as `SamplingParams` and as a chat template's variables."""

from typing import Any, Literal

from pydantic import Field, field_validator

from vsgl.api.fields.answer_fields import GENERATION, one_value, refuse_other_sampling, refuse_unhonoured
from vsgl.api.fields.constraints import constraint_params
from vsgl.api.http.bodies import Body, GenerationBody
from vsgl.protocol.params import SamplingParams
from vsgl.protocol.validation import JsonObject

EFFORTS_WITHOUT_THINKING = ("none", "minimal")
# A route that honours one of these reads it itself, in its own API's shape.
ROUTE_FIELDS = {"n", "logprobs", "prompt_logprobs"}
CONSTRAINT_FIELDS = {"json_schema", "strict_schema", "regex", "grammar"}
SHARED_FIELDS = [name for name in SamplingParams.model_fields if name not in ROUTE_FIELDS | CONSTRAINT_FIELDS]
VERBOSITY_NOTES = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}

Verbosity = Literal["low", "medium", "high"]


class Reasoning(Body):
    effort: str | None = None
    enabled: bool | None = None


class Thinking(Body):
    type: Literal["enabled", "disabled", "adaptive"] | None = None


class TemplateBody(GenerationBody):
    """The fields that set a chat template's variables. Every chat API takes all of them."""

    enable_thinking: bool | None = None
    think: bool | str | None = None  # This is Ollama's switch, or its effort.
    thinking: Thinking = Thinking()
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: JsonObject = Field(default={})

    @field_validator("reasoning", mode="before")
    @classmethod
    def _only_an_object_counts(cls, value: Any) -> Any:
        """Some clients send `reasoning: true` to ask for the thought, which they get anyway."""
        return value if isinstance(value, dict) else {}

    @field_validator("thinking", mode="before")
    @classmethod
    def _a_switch_is_a_type(cls, value: Any) -> Any:
        return {"type": "enabled" if value else "disabled"} if isinstance(value, bool) else value

    def template_kwargs(self) -> JsonObject:
        """Most templates know only a switch for thinking, so an effort sets that too."""
        kwargs: JsonObject = {}
        effort = self.reasoning_effort or self.reasoning.effort or self.think
        if effort and isinstance(effort, str):
            kwargs = {"enable_thinking": effort not in EFFORTS_WITHOUT_THINKING, "reasoning_effort": effort}
        by_type = {"enabled": True, "disabled": False}.get(self.thinking.type or "")
        for switch in (by_type, self.reasoning.enabled, self.think, self.enable_thinking):
            if isinstance(switch, bool):
                kwargs["enable_thinking"] = switch
        return kwargs | self.chat_template_kwargs

    def fallback_kwargs(self) -> JsonObject:
        """Adaptive thinking leaves the choice to the server."""
        return {"enable_thinking": True} if self.thinking.type == "adaptive" else {}


def sampling_params(
    fields: JsonObject, body: GenerationBody, max_tokens: int, constraints: dict[str, JsonObject], **own: Any
) -> SamplingParams:
    """Read the fields that all routes share, under all their names, and refuse those that this route cannot honour.

    `max_tokens` is the default. `constraints` and `own` are what the route has read from its API's own fields.
    """
    refuse_unhonoured(fields, GENERATION, honoured=type(body).model_fields)
    given = {name: one_value(fields, name) for name in SHARED_FIELDS}
    given["lora"] = fields.get("lora")  # `Service.read` has settled it, and an empty one has a meaning.
    if body.max_completion_tokens is not None:  # As at OpenAI, it replaces the older name.
        given["max_tokens"] = body.max_completion_tokens
    elif given["max_tokens"] is None:
        given["max_tokens"] = max_tokens
    params = SamplingParams(**given, **constraint_params(fields, constraints), **own)
    refuse_other_sampling(fields, params)
    return params


def verbosity_messages(verbosity: Verbosity) -> list[JsonObject]:
    """No template has a variable for it, so it is an instruction to the model."""
    return [{"role": "system", "content": VERBOSITY_NOTES[verbosity]}] if verbosity in VERBOSITY_NOTES else []
