"""The field `lora`. Here it is an adapter's name, and at llama.cpp it is a list of adapters' ids with their scales."""

from vsgl.api.fields.answer_fields import values_of
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.names import NO_ADAPTER
from vsgl.protocol.validation import JsonObject, abbreviate


def read_lora(fields: JsonObject) -> str | None:
    """The name that a request gives, which may be `NO_ADAPTER`, or None if it leaves the choice to its `model`."""
    names = {_name(path, value) for path, value in values_of(fields, "lora") if value not in ([], {})}
    if len(names) > 1:
        raise InvalidRequestError("lora and options.lora are the same setting, but differ; send one of them")
    return next(iter(names), None)


def with_lora(fields: JsonObject, lora: str) -> JsonObject:
    """A body in which the choice has been settled, and stands in one place."""
    options = fields.get("options")
    return fields | {"lora": lora} | ({"options": options | {"lora": None}} if isinstance(options, dict) else {})


def _name(path: str, value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(one, dict) and one.get("scale") == 0 for one in value):
        return NO_ADAPTER
    raise InvalidRequestError(
        f"{path} is {abbreviate(value)}, but it must be the name of one adapter; vsgl neither scales nor mixes them"
    )
