"""Finding the two secrets, the API key and the shared key, in an argument or else in the environment."""

import os

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import SHARED_KEY_VARIABLE

API_KEY_VARIABLE = "VSGL_API_KEY"
MIN_KEY_LENGTH = 16  # Someone who records a handshake can try keys against it offline, so a key must be long.


def find_api_key(given: str | None) -> str | None:
    key = given or os.environ.get(API_KEY_VARIABLE)
    if key and key.isspace():  # HTTP drops the spaces around a key, so a request with no key would match.
        raise InvalidRequestError(f"the API key is only white space; give a real one, or unset {API_KEY_VARIABLE}")
    return key or None


def find_shared_key(given: str | None) -> str | None:
    key = (given or os.environ.get(SHARED_KEY_VARIABLE, "")).strip()
    if key and len(key) < MIN_KEY_LENGTH:
        raise InvalidRequestError(f"the shared key must have at least {MIN_KEY_LENGTH} characters")
    return key or None
