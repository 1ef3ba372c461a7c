"""The images among a chat's messages, and the marks that keep their places.

While the messages are fitted to a template they are merged, reordered and escaped, all as plain text. In that text an
image is a mark with its number, which no client can spell. Only the template itself is given a list of parts.
"""

import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.validation import JsonObject

IMAGE_TYPES = ("image_url", "image", "input_image")  # Only the first has a shape that is read.
NONCE = f"i{secrets.token_hex(16)}"
MARK = re.compile(f"{NONCE}([0-9]+)i")


@dataclass(frozen=True)
class Sight:
    """Whether a model can see, as far as its chats need to know."""

    image_token_id: int | None = None  # The placeholder, if it can.
    remedy: str = ""  # If it cannot, this ends the refusal of an image.

    @property
    def sees(self) -> bool:
        return self.image_token_id is not None

    @property
    def reads(self) -> str:
        return "text and images" if self.sees else "text"


BLIND = Sight()


def find_images(messages: list[JsonObject]) -> Iterator[tuple[str, JsonObject]]:
    """Each image's place and its part, in the order of their marks' numbers. The messages may be of any shape."""
    for index, message in enumerate(messages):
        content = message.get("content")
        for position, part in enumerate(content if isinstance(content, list) else ()):
            if is_image(part):
                yield f"messages[{index}].content[{position}]", part


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_TYPES


def mark(number: int) -> str:
    return f"{NONCE}{number}i"


def with_parts(message: JsonObject, even_for_text: bool) -> JsonObject:
    """The message as a template takes it. Its content becomes a list of parts if it has an image."""
    first, *others = MARK.split(message["content"])[::2]
    if not others:
        return message | {"content": [_text_part(first)]} if even_for_text else message
    parts = [_text_part(first), *(part for text in others for part in ({"type": "image"}, _text_part(text)))]
    return message | {"content": [part for part in parts if part.get("text") != ""]}


def restore_marks(prompt: str, messages: list[JsonObject], placeholder: str) -> str:
    """Put each image's mark where the template has written its placeholder. A client's own spelling is escaped."""
    marks = [found[0] for message in messages for found in MARK.finditer(message["content"])]
    if not marks:
        return prompt
    first, *others = prompt.split(placeholder)
    if len(others) != len(marks):
        raise InvalidRequestError(
            f"the chat has {len(marks)} images, but its template wrote {placeholder} {len(others)} times; put images "
            "in the user's messages, or start the server with a --chat-template that shows them"
        )
    return first + "".join(own + text for own, text in zip(marks, others, strict=True))


def _text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}
