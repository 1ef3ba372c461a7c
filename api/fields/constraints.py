"""The fields that constrain an answer, under the names of OpenAI, Anthropic, vLLM, SGLang, llama.cpp and Ollama."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from vsgl.api.http.bodies import Body
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject, abbreviate

ANY_OBJECT = {"type": "object"}


class StructuredOutputs(Body):
    json_schema: Any = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = None


class Constraints(Body):
    json_schema: Any = None
    strict_schema: bool = True
    regex: str | None = None
    grammar: str | None = None
    response_format: Any = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    guided_grammar: str | None = None
    ebnf: str | None = None
    format: Any = None

    def given(self) -> Iterator[tuple[str, JsonObject]]:
        """Each field's name, with the fields of `SamplingParams` that it stands for. There are none if it is unset."""
        newer = self.structured_outputs
        schemas = {
            "json_schema": self.json_schema,
            "guided_json": self.guided_json,
            "structured_outputs.json": newer.json_schema,
            "structured_outputs.json_object": ANY_OBJECT if newer.json_object else None,
        }
        for name, schema in schemas.items():
            yield name, schema_params(schema, self.strict_schema)
        yield "response_format", format_params("response_format", self.response_format or None)
        yield "format", schema_params(ANY_OBJECT if self.format == "json" else self.format or None, strict=False)
        regexes = {"regex": self.regex, "guided_regex": self.guided_regex, "structured_outputs.regex": newer.regex}
        for name, regex in regexes.items():
            yield name, {} if regex is None else {"regex": regex}
        grammars = {
            "grammar": self.grammar,
            "ebnf": self.ebnf,
            "guided_grammar": self.guided_grammar,
            "structured_outputs.grammar": newer.grammar,
            "guided_choice": _choice_grammar(self.guided_choice),
            "structured_outputs.choice": _choice_grammar(newer.choice),
        }
        for name, grammar in grammars.items():
            yield name, {"grammar": grammar} if grammar else {}  # llama.cpp's front ends send an empty one.


def constraint_params(fields: JsonObject, own: dict[str, JsonObject]) -> JsonObject:
    """The request's one constraint, as fields of `SamplingParams`. `own` has those in its API's own places, by name."""
    named = [*own.items(), *Constraints(**fields).given()]
    if isinstance(options := fields.get("options"), dict):
        named += [(f"options.{name}", params) for name, params in Constraints(**options).given()]
    given = [(name, params) for name, params in named if params]
    for name, params in given[1:]:
        if params != given[0][1]:
            raise InvalidRequestError(f"give {given[0][0]} or {name}, not both")
    return given[0][1] if given else {}


def schema_params(schema: Any, strict: bool) -> JsonObject:
    return {} if schema in (None, "") else {"json_schema": schema, "strict_schema": strict}


def format_params(name: str, response_format: object) -> JsonObject:
    """Read OpenAI's `response_format`, or `text.format`. As there, a schema is strict only if it says so."""
    match response_format:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **rest}}:
            return schema_params(schema, rest.get("strict") is True)
        case {"type": "json_object" | "json_schema", "schema": dict(schema), **rest}:
            return schema_params(schema, rest.get("strict") is True)
        case {"type": "json_object"}:
            return schema_params(ANY_OBJECT, strict=True)
    raise InvalidRequestError(
        f"{name} must have the type text, json_object, or json_schema with a schema, got {abbreviate(response_format)}"
    )


def _choice_grammar(choices: list[str] | None) -> str | None:
    """The choices make one terminal, since llguidance allows a rule only 2,000 alternatives."""
    alternatives = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices or [])
    return f"start: CHOICE\nCHOICE: {alternatives}" if choices else None
