"""The names by which a request asks for a model or for one of its adapters."""

from collections.abc import Collection

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import abbreviate

NO_ADAPTER = ""  # As `lora`, this asks for the base model, even where an adapter is the default.
LISTED_NAMES = 50  # An error lists no more than this many.


def plain_name(name: str) -> str:
    """As in Ollama, a name's case does not matter, and neither does the tag `latest`."""
    return name.lower().removesuffix(":latest")


def list_names(names: Collection[str]) -> str:
    return ", ".join([*names][:LISTED_NAMES]) + (", and more" if len(names) > LISTED_NAMES else "")


def find_adapter(name: str, adapters: Collection[str]) -> str | None:
    """The adapter's own spelling of its name."""
    if name in adapters:
        return name
    wanted = plain_name(name)
    return next((own for own in adapters if plain_name(own) == wanted), None)


def require_adapter(lora: str, adapters: Collection[str]) -> str:
    """The adapter that a request's `lora` names, or `NO_ADAPTER` if it asks for that."""
    found = NO_ADAPTER if lora == NO_ADAPTER else find_adapter(lora, adapters)
    if found is None:
        choice = f"its adapters are {list_names(adapters)}" if adapters else "load one with --lora NAME=PATH"
        raise InvalidRequestError(f"lora is {abbreviate(lora)}, but the model has no such adapter; {choice}")
    return found
