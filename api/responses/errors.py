"""An error in the shape of the Responses API."""

from vsgl.api.http.errors import openai_error
from vsgl.protocol.errors import PROMPT_TOO_LONG
from vsgl.protocol.validation import JsonObject

CODES = {400: "invalid_prompt", 401: "invalid_api_key", 429: "rate_limit_exceeded"}


def responses_error(message: str, status: int) -> JsonObject:
    """The clients of this API act on `code`, so it is one of OpenAI's names here, and not the status."""
    code = CODES.get(status, "server_error" if status >= 500 else None)
    if PROMPT_TOO_LONG in message:
        code = "context_length_exceeded"
    return {"error": openai_error(message, status)["error"] | {"code": code}}
