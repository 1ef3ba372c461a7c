"""Reading the origins of --allowed-origins and the hosts of --allowed-media-domains, as people write them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv6Address

from pydantic import TypeAdapter

from vsgl.protocol.validation import abbreviate

ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?")
HOST = re.compile(r"[a-z0-9_-][a-z0-9._-]*")
SCHEME_PORTS = {"http": 80, "https": 443}


def read_origins(texts: Iterable[str]) -> tuple[str, ...]:
    """Each text may hold several origins. One that is given twice is kept once."""
    origins = [_normalize(origin) for text in texts for origin in _split(text)]
    return tuple(dict.fromkeys(origins))


def read_hosts(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(_normalize_host(host) for text in texts for host in _split(text))


def _normalize_host(given: str) -> str:
    if HOST.fullmatch(given.lower()):
        return given.lower()
    with suppress(ValueError):
        return str(IPv6Address(given.strip("[]")))
    raise ValueError(
        f"{abbreviate(given)} is not a host; write its name in ASCII, with no scheme, port, path or wildcard, "
        "such as images.example.com"
    )


def _split(text: str) -> list[str]:
    """Read a JSON list, as vLLM takes, or items that have commas or spaces between them."""
    with suppress(ValueError):
        return TypeAdapter(list[str]).validate_json(text)
    return text.replace(",", " ").split()


def _normalize(given: str) -> str:
    """The origin as a browser writes it in its Origin header, so that the two can be compared as strings."""
    origin = given.lower()
    if origin in ("*", "null"):  # A browser sends null for a local file or a sandboxed frame.
        return origin
    if parts := ORIGIN.fullmatch(origin):
        scheme, host, port = parts.groups()
        with suppress(ValueError):
            if host.startswith("["):
                host = f"[{IPv6Address(host[1:-1])}]"
            if port is None or int(port) == SCHEME_PORTS.get(scheme):
                return f"{scheme}://{host}"
            if int(port) < 2**16:
                return f"{scheme}://{host}:{int(port)}"
    raise ValueError(
        f"{abbreviate(given)} is not an origin; write SCHEME://HOST[:PORT] in ASCII, with no path or wildcard, "
        "such as http://localhost:3000, or give '*' to allow every page"
    )
