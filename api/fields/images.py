"""Each API has its own shape for an image, and a chat has OpenAI's. The engine decodes it, or refuses it."""

from typing import Any

from vsgl.protocol.validation import JsonObject


def image_part(url: str, detail: Any = None) -> JsonObject:
    return {"type": "image_url", "image_url": {"url": url} | ({} if detail is None else {"detail": detail})}


def inline_image_part(base64: str) -> JsonObject:
    """It has no media type, since the engine goes by the bytes."""
    return image_part(f"data:;base64,{base64}")
