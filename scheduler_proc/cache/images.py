"""The encoder cache: which images' embeddings the workers hold.

A request needs an image's embeddings until its prefill has passed that image. They are then kept for a while, because
the prefix cache alone is not enough: a cached prefix ends at a page or at a snapshot, which often lies inside an image.
"""

from collections import OrderedDict
from collections.abc import Iterable

from vsgl.protocol.images import Image
from vsgl.scheduler_proc.request import Request

KEPT_TOKENS = 8192  # The embeddings that no request needs have at most this many tokens. Each is an fp32 hidden state.


class ImageCache:
    def __init__(self, caching: bool) -> None:
        self.kept_tokens = KEPT_TOKENS if caching else 0
        self.held: OrderedDict[str, int] = OrderedDict()  # The tokens of each, by its digest. The last used is last.

    def match(self, requests: Iterable[Request]) -> None:
        """Tell each request which images it has to encode. One that a prompt has twice is encoded once."""
        for request in requests:
            if request.submit.images:
                lacking: dict[str, Image] = {}
                for image in _ahead(request):
                    if image.digest not in self.held:
                        lacking.setdefault(image.digest, image)
                request.unencoded = list(lacking.values())

    def add(self, image: Image) -> None:
        self.held[image.digest] = image.tokens

    def evict(self, running: Iterable[Request], everything: bool = False) -> list[str]:
        """Forget the oldest of the images that no running request needs. Returns their digests."""
        if not self.held:
            return []
        needed = {image.digest for request in running for image in _ahead(request)} & self.held.keys()
        for digest in sorted(needed):
            self.held.move_to_end(digest)
        excess = sum(tokens for digest, tokens in self.held.items() if digest not in needed)
        excess -= 0 if everything else self.kept_tokens
        dropped = []
        while excess > 0:
            digest, tokens = self.held.popitem(last=False)
            dropped.append(digest)
            excess -= tokens
        return dropped


def _ahead(request: Request) -> tuple[Image, ...]:
    return request.images_from(len(request.tokens) - request.uncached_tokens)
