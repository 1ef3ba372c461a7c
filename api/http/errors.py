"""An error in the shape that each API's clients expect. The route's path says which API that is."""

from fastapi import Response

from vsgl.api.http.bodies import json_response
from vsgl.protocol.errors import PROMPT_TOO_LONG
from vsgl.protocol.validation import JsonObject

COMMON_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
OPENAI_TYPES = COMMON_TYPES | {500: "server_error", 503: "service_unavailable", 504: "timeout"}
ANTHROPIC_TYPES = COMMON_TYPES | {
    404: "not_found_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
RESPONSES_CODES = {400: "invalid_prompt", 401: "invalid_api_key", 429: "rate_limit_exceeded"}


def error_response(message: str, status: int, path: str = "") -> Response:
    if path.startswith("/v1/messages"):
        return json_response(anthropic_error(message, status), status)
    if path.startswith("/v1/responses"):
        return json_response(responses_error(message, status), status)
    return json_response(openai_error(message, status), status)


def openai_error(message: str, status: int) -> JsonObject:
    kind = OPENAI_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def responses_error(message: str, status: int) -> JsonObject:
    """The clients of this API act on `code`, so it is one of OpenAI's names here, and not the status."""
    code = RESPONSES_CODES.get(status, "server_error" if status >= 500 else None)
    if PROMPT_TOO_LONG in message:
        code = "context_length_exceeded"
    return {"error": openai_error(message, status)["error"] | {"code": code}}


def anthropic_error(message: str, status: int) -> JsonObject:
    kind = ANTHROPIC_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
