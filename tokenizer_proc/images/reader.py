"""Reading a chat's images within the limits, and placing them in its prompt."""

import hashlib
import math
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from vsgl.checkpoint.footprint import image_work
from vsgl.checkpoint.spec import ModelSpec, VisionSpec
from vsgl.protocol.calls import Chat
from vsgl.protocol.errors import PROMPT_TOO_LONG, InvalidRequestError
from vsgl.protocol.images import PIECE_PATCHES, Image
from vsgl.protocol.limits import MAX_IMAGES, MAX_REQUEST_PIXEL_BYTES
from vsgl.protocol.validation import JsonObject, abbreviate
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.chat.image_parts import MARK, find_images
from vsgl.tokenizer_proc.images.cache import Picture, PictureCache
from vsgl.tokenizer_proc.images.decoding import decode, open_image
from vsgl.tokenizer_proc.images.layouts import Layout, Pixels, load_layout
from vsgl.tokenizer_proc.images.sources import WEB_URL, read_url
from vsgl.tokenizer_proc.jobs import LaneKind, stop_if_abandoned

DETAIL_SCALES = {"auto": 1, "low": 1 / 4, "high": 4, "original": 4}  # Each multiplies the budget of tokens.
# Decoding and resizing take some fifteen bytes for each pixel, so only a few large pictures are worked on at once.
LARGE_PIXELS = 2**22
LARGE_AT_ONCE = 2


class ImageReader:
    """Any thread may call it but the event loop's."""

    def __init__(self, spec: ModelSpec, vision: VisionSpec, placeholder: str, config: EngineConfig) -> None:
        self.spec = spec
        self.vision = vision
        self.placeholder = placeholder
        self.config = config
        self.cache = PictureCache(MAX_REQUEST_PIXEL_BYTES + 2**24)  # It has room for any one chat.
        self._layout: Layout | None = None
        self._loading = threading.Lock()  # transformers' lazy imports are not safe from several threads.
        self._large = threading.Semaphore(LARGE_AT_ONCE)

    def read(self, chat: Chat, most_tokens: int, salt: str = "", choices: int = 1) -> list[Picture]:
        """The chat's pictures, by the numbers of their marks. It stops at the first that is past a limit."""
        parts = list(find_images(chat.messages))
        if len(parts) > MAX_IMAGES:
            raise InvalidRequestError(f"the chat has {len(parts):,} images, and the limit is {MAX_IMAGES}")
        pictures = []
        for number, (place, part) in enumerate(parts, 1):
            stop_if_abandoned()
            layout = self._load_layout()
            try:
                pictures.append(self._read_part(part, layout, salt))
            except InvalidRequestError as error:
                raise InvalidRequestError(f"cannot read image {number}, at {place}: {error}") from None
            _check_totals(pictures, most_tokens, choices)
        return pictures

    def locate(self, ids: list[int], tiles: Sequence[Image]) -> tuple[Image, ...]:
        """Give each tile the position of its run of placeholders."""
        places = [position for position, token in enumerate(ids) if token == self.vision.image_token_id]
        if len(places) != sum(tile.tokens for tile in tiles):
            raise InvalidRequestError(f"this model cannot take images, since {self.placeholder} is not one token")
        located = []
        taken = 0
        for tile in tiles:
            located.append(replace(tile, start=places[taken]))
            taken += tile.tokens
        return tuple(located)

    def _load_layout(self) -> Layout:
        with self._loading:
            self._layout = self._layout or load_layout(self.vision)
            return self._layout

    def _read_part(self, part: JsonObject, layout: Layout, salt: str) -> Picture:
        url, detail = _url_and_detail(part)
        if not isinstance(url, str):
            raise InvalidRequestError('it must have the form {"type": "image_url", "image_url": {"url": "data:..."}}')
        if not isinstance(detail, str) or detail not in DETAIL_SCALES:
            raise InvalidRequestError(f"its detail must be one of {', '.join(DETAIL_SCALES)}, got {abbreviate(detail)}")
        budget = math.ceil((self.config.image_tokens or layout.default_budget) * DETAIL_SCALES[detail])
        file = read_url(url, self.config.allowed_media_domains)
        # With the salt in the key, the time that a request takes says nothing of what other users have sent.
        key = (hashlib.sha256(file).digest(), budget, salt)
        if picture := self.cache.get(key):
            return picture
        image = open_image(file)
        with self._large if image.width * image.height > LARGE_PIXELS else nullcontext():
            stop_if_abandoned()
            arrays, texts = layout.arrange(decode(image), budget)
        tiles = tuple(self._tile(pixels, salt) for pixels in arrays)
        runs = (self.placeholder * tile.tokens + text for tile, text in zip(tiles, texts[1:], strict=True))
        picture = Picture(texts[0] + "".join(runs), tiles)
        self.cache.put(key, picture)
        return picture

    def _tile(self, array: Pixels, salt: str) -> Image:
        vision = self.vision
        rows, columns = (length // vision.token_side for length in array.shape[1:])
        pixels = array.tobytes()
        digest = hashlib.sha256(ascii((salt, rows, columns)).encode())
        digest.update(pixels)
        pieces = vision.stack.layers * math.ceil(rows * columns * vision.merge_size**2 / PIECE_PATCHES)
        work = image_work(self.spec, vision, rows * columns)
        return Image(0, rows, columns, digest.hexdigest(), pieces, work, pixels)


def write_pictures(prompt: str, pictures: Sequence[Picture]) -> tuple[str, list[Image]]:
    """Put each picture's text in its mark's place. Returns that prompt, and the tiles in the order that it has them."""
    tiles = [tile for number in MARK.findall(prompt) for tile in pictures[int(number)].tiles]
    return MARK.sub(lambda found: pictures[int(found[1])].text, prompt), tiles


def lane_kind(prompt: object) -> LaneKind:
    """A small file can be a huge picture, and a host can be slow. Neither should hold up a request that has neither."""
    urls = [_url_and_detail(part)[0] for _, part in find_images(prompt.messages)] if isinstance(prompt, Chat) else []
    if any(isinstance(url, str) and WEB_URL.match(url) for url in urls):
        return "fetch"
    return "images" if urls else "text"


def _url_and_detail(part: JsonObject) -> tuple[object, object]:
    given = part.get("image_url")
    fields = given if isinstance(given, dict) else {"url": given}
    return fields.get("url"), fields.get("detail") or part.get("detail") or "auto"


def _check_totals(pictures: Sequence[Picture], most_tokens: int, choices: int) -> None:
    if (tokens := sum(picture.tokens for picture in pictures)) > most_tokens:
        raise InvalidRequestError(
            f"the first {len(pictures)} images alone have {tokens:,} tokens, far more than the context holds; "
            f'send fewer, or with "detail": "low" ({PROMPT_TOO_LONG})'
        )
    if choices * sum(picture.pixel_bytes for picture in pictures) > MAX_REQUEST_PIXEL_BYTES:
        raise InvalidRequestError(
            f"the resized images, counted once for each of n = {choices} choices, are over the limit of "
            f'{MAX_REQUEST_PIXEL_BYTES:,} bytes; send fewer, or with "detail": "low"'
        )
