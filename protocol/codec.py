"""Messages as bytes: a msgpack map of the fields, with the class's name under "type"."""

from array import array
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any, get_args

import msgpack
from pydantic import BaseModel, TypeAdapter, ValidationError

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.limits import LARGE_BYTES
from vsgl.protocol.outputs import Logprob
from vsgl.protocol.validation import abbreviate, explain

_logprob_fields = itemgetter(*Logprob.__annotations__)


class PackedIds(array):  # type: ignore[type-arg]
    """Token ids at four bytes each, in memory and between the engine's processes. Make one as `PackedIds("i", ids)`."""


class PackedList:
    """A list whose items are encoded as they come, so that sending a huge one is only a copy."""

    def __init__(self) -> None:
        self.count = 0
        self.data = bytearray()

    def append(self, item: object) -> None:
        self.data += _pack(item)
        self.count += 1


def encode(message: object) -> bytes:
    fields = {"type": type(message).__name__, **vars(message)}
    try:
        if PackedList not in map(type, fields.values()):
            return _pack(fields)
        headers = msgpack.Packer()
        parts = [headers.pack_map_header(len(fields))]
        for name, value in fields.items():
            parts.append(_pack(name))
            if type(value) is PackedList:
                parts += [headers.pack_array_header(value.count), value.data]
            else:
                parts.append(_pack(value))
        return b"".join(parts)
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"text holds the lone surrogate {error.object[error.start]!a}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the request cannot be sent: {error}") from None


def _unpack(data: bytes) -> Any:
    """Read a message from one of vsgl's own processes."""
    hook = partial(_build_if_logprob, []) if len(data) > LARGE_BYTES else None
    return msgpack.unpackb(data, strict_map_key=False, ext_hook=lambda _, ids: PackedIds("i", ids), object_hook=hook)


def decode(data: bytes, kinds: Any, unpack: Callable[[bytes], Any] = _unpack) -> Any:
    """Read and validate a message whose class is `kinds`, or is in that union."""
    try:
        fields = unpack(data)
        adapter = _adapters(kinds)[fields.pop("type")]
    except InvalidRequestError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, msgpack.UnpackException):
        raise InvalidRequestError(
            f"expected a msgpack map whose type is one of {', '.join(_adapters(kinds))}"
        ) from None
    try:
        return adapter.validate_python(fields)
    except ValidationError as error:
        raise explain(error) from None
    except TypeError as error:  # A field's name was not text.
        raise InvalidRequestError(f"the message is malformed: {error}") from None


@cache
def _adapters(kinds: Any) -> dict[str, TypeAdapter[Any]]:
    return {kind.__name__: TypeAdapter(kind) for kind in get_args(kinds) or [kinds]}


def _build_if_logprob(no_top: list[Logprob], fields: dict[Any, Any]) -> Any:
    """A reply can have half a million logprobs. pydantic would hold the GIL for a second, and use twice the memory.

    Those with no alternatives share one empty list, which halves the pause of Python's garbage collector.
    """
    if "token_id" not in fields:
        return fields
    fields["top"] = fields["top"] or no_top
    return Logprob(*_logprob_fields(fields))


def _pack(value: object) -> bytes:
    return bytes(msgpack.packb(value, default=_to_plain_data))


def _to_plain_data(value: Any) -> Any:
    if isinstance(value, PackedIds):
        return msgpack.ExtType(0, value.tobytes())
    if hasattr(value, "tolist"):  # Token ids often come as numpy or torch values.
        return value.tolist()
    if isinstance(value, BaseModel):  # A field that was left out must stay so, since the server may have a default.
        return {name: field for name, field in vars(value).items() if name in value.model_fields_set}
    if hasattr(value, "__dict__"):
        return vars(value)
    raise TypeError(f"{abbreviate(value)} is out of range, or is not plain data")
