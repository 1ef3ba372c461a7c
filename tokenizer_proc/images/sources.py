"""Getting an image's file: out of a data URL, or from a host that the server's owner has allowed.

Whoever can send a request chooses the URL. So no local file is ever opened, each redirect is checked as the first URL
was, and nothing of the server's, such as a proxy's password or a netrc file, goes into the fetch.
"""

import asyncio
import base64
import re
from collections.abc import Collection
from contextlib import aclosing

import httpx2

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.limits import MAX_IMAGE_BYTES
from vsgl.protocol.validation import abbreviate
from vsgl.tokenizer_proc.jobs import stop_if_abandoned

FETCH_SECONDS = 20  # For one image, from the first connection to the last byte.
MAX_REDIRECTS = 5
WEB_URL = re.compile("https?://", re.IGNORECASE)
DATA_URL = re.compile("data:[^,]{0,256}?base64,", re.IGNORECASE)  # The media type is not read, since it is often wrong.
URL_SAFE_ALPHABET = bytes.maketrans(b"-_", b"+/")
INLINE = "send the file inline, as data:image/png;base64,..."


def read_url(url: str, allowed_hosts: Collection[str]) -> bytes:
    """This blocks, so it must not run on the event loop."""
    if header := DATA_URL.match(url):
        return _decode_base64(url[header.end() :])
    if WEB_URL.match(url):
        return asyncio.run(_fetch(url, allowed_hosts))
    raise InvalidRequestError(f"its URL is {abbreviate(url)}, and the server opens no local file; {INLINE}")


def _decode_base64(text: str) -> bytes:
    """Encoders differ in their alphabet, their line breaks and their padding."""
    digits = text.encode(errors="replace").translate(URL_SAFE_ALPHABET, b" \t\r\n").rstrip(b"=")
    _check_size(len(digits) * 3 // 4)
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise InvalidRequestError("its data is not valid base64") from None


async def _fetch(url: str, allowed_hosts: Collection[str]) -> bytes:
    headers = {"Accept": "image/jpeg, image/png, image/webp, image/gif, image/bmp", "Accept-Encoding": "identity"}
    try:
        _check_host(httpx2.URL(url), allowed_hosts)  # A refusal need not wait for the certificates to load.
        client = httpx2.AsyncClient(headers=headers, trust_env=False, timeout=None)
        async with client, asyncio.timeout(FETCH_SECONDS):
            request = client.build_request("GET", url)
            # The library could follow redirects, but it would read the whole body of each.
            for _ in range(1 + MAX_REDIRECTS):
                async with aclosing(await client.send(request, stream=True)) as response:
                    if not response.next_request:
                        return await _read_body(response)
                    request = response.next_request
                _check_host(request.url, allowed_hosts)
    except TimeoutError:
        raise InvalidRequestError(f"it did not arrive within {FETCH_SECONDS} s") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
        raise InvalidRequestError(f"it cannot be fetched: {str(error) or type(error).__name__:.200}") from None
    raise InvalidRequestError(f"its URL redirects more than {MAX_REDIRECTS} times")


def _check_host(url: httpx2.URL, allowed_hosts: Collection[str]) -> None:
    host = url.raw_host.decode("ascii").lower()
    if host not in allowed_hosts:
        raise InvalidRequestError(f"its host {abbreviate(host)} is not in --allowed-media-domains; {INLINE}")
    if url.scheme not in ("http", "https") or not 0 <= (url.port or 0) < 2**16:
        raise InvalidRequestError(f"{abbreviate(str(url))} is not a valid http or https URL")


async def _read_body(response: httpx2.Response) -> bytes:
    if response.status_code != 200:
        raise InvalidRequestError(f"its host answered with status {response.status_code}")
    # A small compressed body can unpack to any size, so none is asked for and none is unpacked.
    if response.headers.get("Content-Encoding", "").lower() not in ("", "identity"):
        raise InvalidRequestError("its host sent a compressed body, though it was asked not to")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        _check_size(len(body))
        stop_if_abandoned()
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise InvalidRequestError(f"its file is over the limit of {MAX_IMAGE_BYTES:,} bytes; scale it down")
