import copy

import pytest
from pydantic import BaseModel, ConfigDict

from vsgl.api.ollama.schemas import close_objects

NAMED = {"properties": {"name": {"type": "string"}}}


def pydantic_schema(**config):
    class Pet(BaseModel):
        model_config = ConfigDict(**config)
        name: str

    class Owner(BaseModel):
        model_config = ConfigDict(**config)
        pets: list[Pet] | None
        properties: dict[str, int] = {"properties": 1}

    return Owner.model_json_schema()


def test_objects_are_closed_as_pydantic_closes_them():
    schema = pydantic_schema()
    close_objects(schema)
    assert schema == pydantic_schema(extra="forbid")


@pytest.mark.parametrize(
    "schema",
    [
        pydantic_schema(extra="allow"),
        {"type": "object", "properties": {}},
        NAMED | {"required": ["age"]},
        {"allOf": [NAMED, {"properties": {"age": {}}}]},
        NAMED | {"anyOf": [{"properties": {"age": {}}}]},
        {"properties": 5, "items": True, "required": 5},
    ],
)
def test_a_schema_that_needs_other_properties_is_left_alone(schema):
    closed = copy.deepcopy(schema)
    close_objects(closed)
    assert closed == schema
