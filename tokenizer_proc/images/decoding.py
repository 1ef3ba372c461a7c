"""From an image's file to the picture that a person would see: upright, in RGB, and on white where it is clear."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from vsgl.protocol.errors import InvalidRequestError
from vsgl.protocol.limits import MAX_IMAGE_ASPECT, MAX_IMAGE_PIXELS

# Pillow knows dozens more. Those are seldom tested against hostile files, and for EPS it would run Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_JPEG_SCANS = 1000  # A progressive JPEG has about ten. Each costs a pass over the image, and needs only a few bytes.
START_OF_SCAN = b"\xff\xda"

warnings.filterwarnings("ignore", module=r"PIL\.")  # What is wrong with a client's file is not for the server's log.


def open_image(file: bytes) -> Image.Image:
    """Read only the header, and refuse a picture that would cost too much to decode."""
    with _blaming_the_file():
        image = Image.open(io.BytesIO(file), formats=FORMATS)
    size = f"it is {image.width:,} by {image.height:,} pixels"
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise InvalidRequestError(f"{size}, and the limit is {MAX_IMAGE_PIXELS:,} pixels; scale it down")
    if max(image.size) > MAX_IMAGE_ASPECT * min(image.size):
        raise InvalidRequestError(f"{size}, and one side may be at most {MAX_IMAGE_ASPECT} times the other; crop it")
    if image.info.get("progressive") and file.count(START_OF_SCAN) > MAX_JPEG_SCANS:
        raise InvalidRequestError(f"it is a JPEG of more than {MAX_JPEG_SCANS:,} scans; save it again")
    return image


def decode(image: Image.Image) -> Image.Image:
    """Of an animation, this gives the first frame."""
    with _blaming_the_file():
        image.load()
        with suppress(Exception):  # Viewers show a picture whose metadata is damaged.
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255, which leaves nearly all of it white.
            values = np.asarray(image)
            grey = np.where(values == image.info.get("transparency", -1), 255, values >> 8)
            image = Image.fromarray(grey.astype(np.uint8))
        if not image.has_transparency_data:
            return image if image.mode == "RGB" else image.convert("RGB")
        image = image.convert("RGBA")
        page = Image.new("RGB", image.size, "white")
        page.paste(image, mask=image)
        return page


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise InvalidRequestError("it is not a JPEG, PNG, WebP, GIF or BMP file; convert it to one of those") from None
    except Image.DecompressionBombError:
        raise InvalidRequestError(f"it is far over the limit of {MAX_IMAGE_PIXELS:,} pixels; scale it down") from None
    except Exception as error:  # Pillow's readers raise many kinds.
        raise InvalidRequestError(f"its file is damaged or cut off: {error!s:.200}") from None
