"""Getting and decoding an image's file, in the forms in which people have them."""

import base64
import gzip
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image

from support.mock_http import mock_http
from support.vision import picture, saved
from vsgl import InvalidRequestError
from vsgl.launcher.cli import parse_flags
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.images import sources
from vsgl.tokenizer_proc.images.decoding import decode, open_image
from vsgl.tokenizer_proc.images.sources import read_url

RED, WHITE, GREY = (200, 30, 30), (255, 255, 255), (100, 100, 100)
PNG = saved(picture(20, 10))
LOOPBACK = ["127.0.0.1"]


def halves(mode, left, right):
    image = Image.new(mode, (64, 32), left)
    image.paste(Image.new(mode, (32, 32), right), (32, 0))
    return image


def with_palette():
    image = halves("P", 0, 1)
    image.putpalette([*RED, 0, 0, 0])
    return image


def on_its_side():
    exif = Image.Exif()
    exif[0x0112] = 6  # A viewer must turn it clockwise.
    return saved(halves("RGB", RED, WHITE).rotate(90, expand=True), "JPEG", exif=exif)


def declaring(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


PLAIN = halves("RGB", RED, WHITE)
CLEAR = halves("RGBA", (*RED, 255), (0, 0, 0, 0))
MORE_FRAMES = {"save_all": True, "append_images": [Image.new("RGB", PLAIN.size, "blue")]}
# Each looks the same: a colour on the left, and white on the right.
FILES = {
    "rotated JPEG": (on_its_side(), RED),
    "progressive JPEG": (saved(PLAIN, "JPEG", progressive=True), RED),
    "JPEG with a second picture": (saved(PLAIN, "MPO", **MORE_FRAMES), RED),
    "damaged EXIF": (saved(PLAIN, exif=b"Exif\0\0damaged!"), RED),
    "CMYK": (saved(PLAIN.convert("CMYK"), "JPEG"), RED),
    "transparent PNG": (saved(CLEAR), RED),
    "half transparent grey": (saved(halves("LA", (0, 155), (0, 0))), GREY),
    "transparent palette": (saved(with_palette(), transparency=1), RED),
    "transparent GIF": (saved(with_palette(), "GIF", transparency=1), RED),
    "transparent WebP": (saved(CLEAR, "WEBP", lossless=True), RED),
    "grey": (saved(halves("L", 100, 255), "JPEG"), GREY),
    "16-bit grey": (saved(halves("I;16", 100 * 257, 65535)), GREY),
    "transparent 16-bit grey": (saved(halves("I;16", 100 * 257, 7), transparency=7), GREY),
    "1 bit": (saved(halves("1", 0, 1)), (0, 0, 0)),
    "animated GIF": (saved(PLAIN, "GIF", **MORE_FRAMES), RED),
    "animated WebP": (saved(PLAIN, "WEBP", lossless=True, **MORE_FRAMES), RED),
    "BMP": (saved(PLAIN, "BMP"), RED),
}


@pytest.mark.parametrize("name", FILES)
def test_a_picture_is_decoded_as_a_viewer_shows_it(name):
    file, left = FILES[name]
    image = decode(open_image(file))
    assert (image.mode, image.size) == ("RGB", (64, 32))
    assert np.allclose([image.getpixel((8, 8)), image.getpixel((56, 24))], [left, WHITE], atol=4)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_file_that_is_cut_off_is_refused(kind):
    file = saved(picture(90, 90), kind)
    with pytest.raises(InvalidRequestError, match="damaged or cut off"):
        decode(open_image(file[: len(file) // 2]))


REFUSED_UNREAD = {
    "empty": (b"", "not a JPEG, PNG, WebP, GIF or BMP"),
    "TIFF": (saved(PLAIN, "TIFF"), "not a JPEG"),
    "EPS": (saved(PLAIN, "EPS"), "not a JPEG"),
    "large": (declaring(9000, 9000), "9,000 by 9,000 pixels, and the limit is 67,108,864"),
    "huge": (declaring(60_000, 60_000), "far over the limit of 67,108,864"),
    "thin": (declaring(1, 201), "at most 200 times"),
    "scans": (FILES["progressive JPEG"][0] + b"\xff\xda" * 1000, "more than 1,000 scans"),
}


@pytest.mark.parametrize("name", REFUSED_UNREAD)
def test_a_file_past_a_limit_is_refused_before_it_is_decoded(name):
    file, reason = REFUSED_UNREAD[name]
    with pytest.raises(InvalidRequestError, match=reason):
        open_image(file)


def test_a_phones_largest_photo_is_within_the_limits():
    assert open_image(declaring(9248, 6936)).size == (9248, 6936)


@pytest.mark.parametrize(
    "header", ["data:image/jpeg;base64,", "data:;base64,", "DATA:text/plain;charset=utf-8;BASE64,"]
)
def test_a_data_url_may_have_any_media_type_and_any_usual_base64(header):
    file = PNG + b"\0" * (4 - len(PNG) % 3)  # So that it has padding.
    for digits in (base64.b64encode(file), base64.encodebytes(file), base64.urlsafe_b64encode(file).rstrip(b"=")):
        assert read_url(header + digits.decode(), []) == file


def test_a_url_that_is_neither_inline_nor_on_the_web_is_refused(tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(PNG)
    for url in (str(path), path.as_uri(), f"file://127.0.0.1{path}", "data:image/png,abc", ""):
        with pytest.raises(InvalidRequestError, match="opens no local file"):
            read_url(url, LOOPBACK)
    for digits in ("A", "AA!A", "é\ud800"):
        with pytest.raises(InvalidRequestError, match="not valid base64"):
            read_url(f"data:;base64,{digits}", [])


@pytest.fixture
def host():
    """The URL of a mock, and the paths that it has been asked for."""
    asked = []
    ended = threading.Event()

    def trickle():
        while not ended.wait(0.01):
            yield "more"

    def answer(path, _):
        asked.append(path)
        return {
            "/a.png": (200, PNG),
            "/moved": (302, b"", {"Location": "/a.png"}),
            "/away": (302, b"", {"Location": f"http://localhost:{port}/a.png"}),
            "/ftp": (302, b"", {"Location": f"ftp://127.0.0.1:{port}/a.png"}),
            "/loop": (302, b"", {"Location": "/loop"}),
            "/packed": (200, gzip.compress(PNG), {"Content-Encoding": "gzip"}),
            "/slow": (200, trickle()),
            "/endless": (200, iter(lambda: "x" * 2**16, None)),
        }.get(path, (404, b""))

    with mock_http(answer) as port:
        yield f"http://127.0.0.1:{port}", asked
        ended.set()


def test_an_allowed_host_is_fetched_from_with_no_proxy(host, monkeypatch):
    url, asked = host
    monkeypatch.setenv("http_proxy", url)  # Through a proxy, the mock would be asked for a whole URL.
    monkeypatch.setenv("no_proxy", "")
    assert read_url(f"{url}/moved", LOOPBACK) == PNG and asked == ["/moved", "/a.png"]


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/away", "'localhost' is not in --allowed-media-domains"),
        ("/ftp", "not a valid http or https URL"),
        ("/loop", "redirects more than 5 times"),
        ("/packed", "compressed body"),
        ("/endless", "over the limit of 25,165,824 bytes"),
        ("/missing", "status 404"),
    ],
)
def test_a_fetch_that_goes_wrong_says_why(host, path, reason):
    url, asked = host
    with pytest.raises(InvalidRequestError, match=reason):
        read_url(url + path, LOOPBACK)
    assert set(asked) == {path}


def test_a_host_that_trickles_is_given_up(host, monkeypatch):
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.2)
    with pytest.raises(InvalidRequestError, match=r"within 0\.2 s"):
        read_url(f"{host[0]}/slow", LOOPBACK)


def test_a_host_that_is_not_allowed_is_never_asked(host):
    url, asked = host
    for disguised in (url, url.replace("//", "//localhost@"), f"{url}/#@localhost"):
        with pytest.raises(InvalidRequestError, match="not in --allowed-media-domains"):
            read_url(disguised, ["localhost"])
    with pytest.raises(InvalidRequestError, match="cannot be fetched"):
        read_url(f"{url}/a\n.png", LOOPBACK)
    assert not asked


def test_the_flag_takes_hosts_and_nothing_else():
    flags = ["--allowed-media-domains", "A.example,b.example", "[0::1]"]
    assert parse_flags(flags).allowed_media_domains == ("a.example", "b.example", "::1")
    for given in ("https://a.example", "*.example", "a.example:80"):
        with pytest.raises(InvalidRequestError, match="is not a host"):
            EngineConfig(allowed_media_domains=given)
