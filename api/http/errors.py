"""An error in OpenAI's shape. Most clients know that one, so the server uses it wherever an API has no other."""

from fastapi import Response

from vsgl.api.http.bodies import json_response
from vsgl.protocol.validation import JsonObject

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "service_unavailable",
    504: "timeout",
}


def openai_error(message: str, status: int) -> JsonObject:
    kind = TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


def openai_error_response(message: str, status: int) -> Response:
    return json_response(openai_error(message, status), status)
