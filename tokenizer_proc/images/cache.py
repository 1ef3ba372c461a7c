"""The resized images of recent requests. A chat sends its images again in each turn, and none is decoded twice."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from vsgl.protocol.images import Image

ENTRY_BYTES = 1024  # What an entry costs beside its pixels and its text, so that tiny ones are bounded too.


@dataclass(frozen=True)
class Picture:
    """One image of a chat, ready for a prompt."""

    text: str  # It has a placeholder for each token of each tile.
    tiles: tuple[Image, ...]  # Their `start` is not set yet.

    @property
    def tokens(self) -> int:
        return sum(tile.tokens for tile in self.tiles)

    @property
    def pixel_bytes(self) -> int:
        return sum(len(tile.pixels) for tile in self.tiles)


class PictureCache:
    """The least recently used go first. Any thread may call it."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # In bytes.
        self.size = 0
        self._pictures: OrderedDict[Hashable, Picture] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Picture | None:
        with self._lock:
            if picture := self._pictures.get(key):
                self._pictures.move_to_end(key)
            return picture

    def put(self, key: Hashable, picture: Picture) -> None:
        with self._lock:
            if key not in self._pictures:  # Two requests may have decoded it at once.
                self._pictures[key] = picture
                self.size += _cost(picture)
            while self.size > self.capacity:
                self.size -= _cost(self._pictures.popitem(last=False)[1])

    def clear(self) -> None:
        with self._lock:
            self._pictures.clear()
            self.size = 0


def _cost(picture: Picture) -> int:
    return picture.pixel_bytes + len(picture.text) + ENTRY_BYTES
