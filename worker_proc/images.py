"""Images on a worker: encoding them piece by piece, holding their embeddings, and placing those in a batch."""

import logging
from collections.abc import Generator, Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.batch import Indices
from vsgl.kernels.interface import Kernels
from vsgl.protocol.errors import EngineError, Failure, GenerationError
from vsgl.protocol.images import Encoding, Image
from vsgl.protocol.messages import Progress, Row, Step
from vsgl.qwen3.loader.encoder import load_tower
from vsgl.qwen3.model import ImageInputs
from vsgl.qwen3.sharding import ProcessGroup
from vsgl.qwen3.vision import VisionTower
from vsgl.runtime import log


class Images:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels, group: ProcessGroup) -> None:
        self.checkpoint = checkpoint
        self.kernels = kernels
        self.group = group
        self.of_request: dict[int, tuple[Image, ...]] = {}
        self.unfinished: dict[int, Generator[None, None, Tensor]] = {}  # By request id.
        self.embeddings: dict[str, Tensor] = {}  # By digest. The scheduler's `ImageCache` decides how long they stay.

    @cached_property
    def tower(self) -> VisionTower:
        """Most servers never get an image, so this is loaded only for the first."""
        assert self.checkpoint.vision
        log.log(logging.DEBUG if self.group.rank else logging.INFO, "loading the vision tower, for the first image")
        return load_tower(self.checkpoint, self.checkpoint.vision, self.kernels, self.group)

    def update(self, step: Step) -> None:
        for digest in step.dropped_images:
            del self.embeddings[digest]
        for request_id in step.left:
            self.of_request.pop(request_id, None)
            self.unfinished.pop(request_id, None)
        self.of_request |= {submit.id: submit.images for submit in step.joined if submit.images}

    @np.errstate(all="ignore")  # A NaN reaches the logits, and fails its own request there.
    def encode(self, request_id: int, encoding: Encoding) -> Progress:
        if not encoding.first:
            try:
                self.unfinished[request_id] = self.tower.encode(encoding.image)
            except EngineError as error:
                return Progress(request_id, error=Failure.of(GenerationError(f"cannot read images: {error}")))
        try:
            for _ in range(encoding.first, encoding.end):
                next(self.unfinished[request_id])
        except StopIteration as finished:
            self.embeddings[encoding.image.digest] = finished.value
            del self.unfinished[request_id]
        return Progress(request_id)

    def inputs(self, rows: Sequence[Row]) -> ImageInputs | None:
        """What images change in a pass over these rows, if anything."""
        if not any(row.id in self.of_request for row in rows):
            return None
        embeddings = []
        first = 0
        for row in rows:
            for image in () if row.first_layer else self.of_request.get(row.id, ()):
                start = max(image.start, row.start)
                end = min(image.end, row.end)
                if start < end:
                    own = self.embeddings[image.digest][start - image.start : end - image.start]
                    embeddings.append((first + start - row.start, own))
            first += len(row.tokens)
        return ImageInputs(self.positions(rows), embeddings)

    def positions(self, rows: Sequence[Row]) -> Indices:
        if self.checkpoint.spec.mrope_section:
            return np.concatenate([mrope_positions(row, self.of_request.get(row.id, ())) for row in rows])
        return np.concatenate([np.arange(row.start, row.end) for row in rows])


def mrope_positions(row: Row, images: Sequence[Image]) -> Indices:
    """Each token's time, row and column. For text the three are equal.

    All of an image's tokens have one time, from which their rows and columns count too. The text after the image goes
    on from the largest of those, so its positions fall behind its places in the prompt.
    """
    places = np.arange(row.start, row.end)
    positions = places[:, None].repeat(3, axis=1)
    for image in images:
        if image.start < row.end and row.start < image.end:
            inside = (image.start <= places) & (places < image.end)
            offsets = places[inside] - image.start
            positions[inside] += np.stack([0 * offsets, *np.divmod(offsets, image.columns)], axis=1) - offsets[:, None]
        positions[max(0, image.end - row.start) :] -= image.tokens - max(image.rows, image.columns)
    return positions
