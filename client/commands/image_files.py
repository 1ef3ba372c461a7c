"""The image files that a user attaches to a message. The client reads them, since a server opens no path."""

import base64
import os
import re
import shlex

from vsgl.client.commands.terminal import format_bytes, one_line
from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.limits import MAX_IMAGE_BYTES
from vsgl.protocol.validation import JsonObject

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif")
WORD = re.compile(r"""'[^']*'|"[^"]*"|(?:\\ |\S)+""")  # A terminal quotes a dragged-in path, or escapes its spaces.


def split_paths(typed: str) -> list[str]:
    """One path as it stands, or any number as a shell would read them."""
    if _is_file(typed):
        return [typed]
    try:
        return shlex.split(typed)
    except ValueError:
        return [typed]


def read_image(path: str) -> JsonObject:
    """The file as a part of a message. Whether it is an image is for the server to say."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidRequestError(one_line(f"cannot read {path}: {getattr(error, 'strerror', error)}")) from None
    if len(data) > MAX_IMAGE_BYTES:
        limit = format_bytes(MAX_IMAGE_BYTES)
        raise InvalidRequestError(one_line(f"{path} is over the {limit} that a request holds; scale it down"))
    return {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(data).decode()}"}}


def named_image(message: str) -> str | None:
    """The first image file that a message names, if there is one."""
    words = (word.rstrip("?!.,").strip("'\"").replace("\\ ", " ") for word in WORD.findall(message))
    return next((word for word in words if word.lower().endswith(SUFFIXES) and _is_file(word)), None)


def _is_file(path: str) -> bool:
    return "\0" not in path and os.path.isfile(os.path.expanduser(path))  # `expanduser` may raise on a null byte.
