"""The fields that say how to generate, under the names that OpenAI and other engines give them."""

import json
from functools import cache
from typing import Any

from pydantic import Field, field_validator

from vsgl.api.bodies import Body, GenerationBody
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.params import SamplingParams
from vsgl.protocol.validation import JsonObject, abbreviate
from vsgl.runtime import log

EFFORTS_WITHOUT_THINKING = ("none", "minimal")
# These would change the answer elsewhere, and vsgl cannot honour them. Each has the values that ask for nothing,
# besides null and the empty ones.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["suffix", "audio", "web_search_options", "chat_template", "documents", "mcp_servers"], ()),
    **dict.fromkeys(["bad_words", "allowed_token_ids", "logits_processors", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(["structural_tag", "guided_whitespace_pattern", "lora", "lora_path", "thinking_budget"], ()),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "no_stop_trim", "background"], (False,)),
    **dict.fromkeys(["best_of", "length_penalty", "typical_p", "tfs_z", "repeat_penalty"], (1,)),
    **dict.fromkeys(["mirostat", "dry_multiplier", "xtc_probability", "top_a", "dynatemp_range"], (0,)),
    "skip_special_tokens": (True,),
    "n_predict": (-1,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "truncation": ("disabled",),
}
UNSUPPORTED_OPTIONS = ("structural_tag", "whitespace_pattern", "disable_any_whitespace")  # In `structured_outputs`.


class Reasoning(Body):
    effort: str | None = None


class TemplateBody(GenerationBody):
    """The fields that set a chat template's variables. Every chat API takes all of them."""

    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: JsonObject = Field(default={})

    @field_validator("reasoning", mode="before")
    @classmethod
    def _only_an_object_counts(cls, value: Any) -> Any:
        """Some clients send `reasoning: true` to ask for the thought, which they get anyway."""
        return value if isinstance(value, dict) else {}

    def template_kwargs(self, effort: str | None = None) -> JsonObject:
        """Most templates know only a switch for thinking, so an effort sets that too."""
        kwargs: JsonObject = {}
        if effort := self.reasoning_effort or self.reasoning.effort or effort:
            kwargs = {"enable_thinking": effort not in EFFORTS_WITHOUT_THINKING, "reasoning_effort": effort}
        if self.enable_thinking is not None:
            kwargs["enable_thinking"] = self.enable_thinking
        return kwargs | self.chat_template_kwargs


class StructuredOutputs(Body):
    json_schema: Any = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = None


class Constraints(Body):
    """vLLM's older and newer names for a constraint, and those of llama.cpp and SGLang."""

    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    guided_grammar: str | None = None
    grammar: str | None = None
    ebnf: str | None = None

    def as_params(self) -> list[tuple[str, Any]]:
        newer = self.structured_outputs
        grammars = [self.grammar, self.ebnf, self.guided_grammar, newer.grammar]
        for choices in filter(None, [self.guided_choice, newer.choice]):
            # The choices make one terminal, since llguidance allows a rule only 2,000 alternatives.
            alternatives = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
            grammars.append(f"start: CHOICE\nCHOICE: {alternatives}")
        schemas = [{"type": "object"} if newer.json_object else None, self.guided_json, newer.json_schema]
        return [
            *(("json_schema", schema) for schema in schemas),
            *(("regex", regex) for regex in (self.guided_regex, newer.regex)),
            *(("grammar", grammar) for grammar in grammars if grammar),  # llama.cpp's front ends send an empty one.
        ]


def sampling_params(fields: JsonObject, **defaults: Any) -> SamplingParams:
    """Read the fields under all their names. Where a request has several for one thing, OpenAI's name wins."""
    for name in fields.keys() & UNSUPPORTED.keys():
        if fields[name] not in (None, "", [], {}, *UNSUPPORTED[name]):
            warn_unsupported(f"the field {name}")
    given = [
        *((name, fields.get(name)) for name in SamplingParams.model_fields if name != "grammar"),
        *Constraints(**fields).as_params(),
        ("max_tokens", fields.get("max_completion_tokens")),
        ("json_schema", _schema(fields.get("response_format"))),
    ]
    for name in filter((fields.get("structured_outputs") or {}).get, UNSUPPORTED_OPTIONS):
        warn_unsupported(f"the field structured_outputs.{name}")
    chosen: JsonObject = {name: value for name, value in given if value is not None}
    return SamplingParams(**defaults | chosen)


def placeholder(kind: str) -> str:
    """The text that stands for an image or a file. An agent keeps it in its history, so a 400 would end the session."""
    warn_unsupported("an image or a file")
    return f"[The {kind} here was left out, since this model reads only text.]"


@cache
def warn_unsupported(what: str) -> None:
    """Each thing is logged once. `what` must not come from the request."""
    log.warning("a request had %s, which vsgl cannot honour and ignores", what)


def _schema(response_format: object) -> JsonObject | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object" | "json_schema", "schema": dict(schema)}:  # This is llama.cpp's place for it.
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise InvalidRequestError(
        "response_format must have the type text, json_object, or json_schema with json_schema.schema, "
        f"got {abbreviate(response_format)}"
    )
