"""What stands in front of every route: the check of a browser's origin, and then the API key."""

import hmac
import ipaddress
import os
from collections.abc import Callable, Container
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from vsgl.protocol.validation import abbreviate

LACKS_KEY = "vsgl.lacks_key"  # This is put in the scope of a request that only an open route may answer.

Refuse = Callable[[str, int, str], Response]  # It makes an error of a message, a status and the request's path.


def require_key(app: ASGIApp, key: str, open_paths: Container[str], refuse: Refuse) -> ASGIApp:
    """The key guards the whole app, so a new route is closed unless its API lists it as open."""
    expected = os.fsencode(key.strip())

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        if any(hmac.compare_digest(one, expected) for one in given):
            return await app(scope, receive, send)
        if scope["path"] in open_paths:
            return await app({**scope, LACKS_KEY: True}, receive, send)
        message = "the API key is missing or wrong; send the header Authorization: Bearer KEY, or x-api-key: KEY"
        refusal = refuse(message, 401, scope["path"])
        refusal.headers["WWW-Authenticate"] = "Bearer"
        await refusal(scope, receive, send)

    return guarded


def check_origin(app: ASGIApp, allowed: tuple[str, ...], address: str, refuse: Refuse) -> ASGIApp:
    """Refuse a request from a foreign web page. A browser would only hide the answer, and the work would be done."""
    # Before a public site may call a local server, Chrome asks whether that allows "private network" access.
    with_cors = CORSMiddleware(
        app, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"], allow_private_network=True
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is None:
            return await app(scope, receive, send)
        if "*" in allowed or origin.lower() in allowed or _is_own(origin, headers.get("host", ""), address):
            return await with_cors(scope, receive, send)
        message = f"the origin {abbreviate(origin)} may not call this server; add it to --allowed-origins"
        await refuse(message, 403, scope["path"])(scope, receive, send)

    return guarded


def _is_own(origin: str, host_header: str, address: str) -> bool:
    """On loopback the Host header proves nothing, since any site can point its own name at 127.0.0.1."""
    try:
        parts = urlsplit(origin.lower())
        name = parts.hostname or ""
        if not ipaddress.ip_address(address).is_loopback:
            return bool(name) and parts.netloc == host_header.lower()
        return name.rpartition(".")[2] == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
