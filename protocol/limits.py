"""The limits on a request's size, and readers of JSON and msgpack that check them before the work is done.

A value of two bytes, such as `{}`, takes a hundred in memory. So the number of values is limited as well as the bytes.
Both libraries parse in C, where no other thread can run. The hooks here are Python, which gives other threads a turn.
"""

import json
from typing import Any

import msgpack

from vsgl.protocol.errors import InvalidRequestError

MAX_MESSAGE_BYTES = 32 * 2**20
MAX_INTEGERS = 2**20  # These are mostly token ids.
MAX_OTHER_VALUES = 250_000  # An object's keys are not counted.
MAX_KEYS = 4096  # pydantic builds an error for each bad entry, so a huge object would take long to refuse.
MAX_PROMPT_LOGPROBS = 2**19  # Each token of a prompt has its own logprob, and one for each alternative.
MAX_IMAGES = 128  # In one chat.
MAX_IMAGE_BYTES = MAX_MESSAGE_BYTES // 4 * 3  # In base64, a file of this size fills a message.
MAX_IMAGE_PIXELS = 2**26  # A phone's photo of 64 megapixels is within this.
MAX_IMAGE_ASPECT = 200  # How many times longer one side may be than the other.
# Resized images are held until their request ends, and each choice sends the scheduler its own copy.
MAX_REQUEST_PIXEL_BYTES = 2**28
MAX_OPEN_PIXEL_BYTES = 2**30
LARGE_BYTES = 2**16  # A larger message is parsed on another thread, so that it stalls no stream.


def parse_json(data: bytes | bytearray) -> Any:
    """`json.loads`, after a quick count of the values. Raises ValueError or RecursionError if it is not JSON."""
    if len(data) <= LARGE_BYTES:
        return json.loads(data)
    if (encoding := json.detect_encoding(data)) != "utf-8":  # `json.loads` also reads UTF-16, but the count could not.
        data = data.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = unescaped.count(b'"') // 2
    _check_counts(0, strings // 2)  # At most half of the strings are keys.
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    containers = outside_strings.count(b"[") + outside_strings.count(b"{")
    keys = min(strings, outside_strings.count(b":"))  # Text that is not JSON can have more colons than strings.
    others = containers + strings - keys
    _check_counts(outside_strings.count(b",") - others, others)
    return json.loads(data, parse_int=lambda text: int(text), parse_float=lambda text: float(text))


def parse_msgpack(data: bytes) -> Any:
    """`msgpack.unpackb`, counting the values as each list or map is completed."""
    integers = 0
    others = 0

    def count(container: Any) -> Any:
        nonlocal integers, others
        if isinstance(container, dict) and len(container) > MAX_KEYS:
            raise InvalidRequestError(f"an object has {len(container):,} keys, and the limit is {MAX_KEYS:,}")
        values = container.values() if isinstance(container, dict) else container
        own_integers = sum(type(value) is int for value in values)
        integers += own_integers
        # Each container counts itself. If its parent counted it, millions could be built before the first check.
        others += 1 + sum(type(value) not in (int, list, dict) for value in values)
        _check_counts(integers, others)
        return container

    longest = MAX_INTEGERS + MAX_OTHER_VALUES
    try:
        return msgpack.unpackb(
            data, strict_map_key=False, list_hook=count, object_hook=count, max_array_len=longest, max_map_len=longest
        )
    except ValueError as error:
        if "exceeds max_" in str(error):  # A list or a map was refused by the length in its header.
            _check_counts(longest, 0)
        raise


def _check_counts(integers: int, others: int) -> None:
    if others > MAX_OTHER_VALUES:
        raise InvalidRequestError(
            f"the request has more JSON values than the limit of {MAX_OTHER_VALUES:,}, not counting integers"
        )
    if integers > MAX_INTEGERS:
        raise InvalidRequestError(f"the request has more token ids or other values than the limit of {MAX_INTEGERS:,}")
