"""The vision tower: an encoder over an image's patches, whose results become the embeddings of the image's tokens.

A token is a small square of patches. Attention does not mind the order of its inputs, so the patches are listed square
by square, and joining a token's patches at the end is only a reshape.
"""

import math
from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vsgl.checkpoint.spec import VisionSpec
from vsgl.kernels.batch import Batch
from vsgl.kernels.interface import Kernels, KVCache, Values
from vsgl.protocol.images import PIECE_PATCHES, Image
from vsgl.protocol.messages import PAGE_SIZE, Row
from vsgl.qwen3.encoder import EncoderLayer, LayerNorm, attention_spec
from vsgl.qwen3.model import Module
from vsgl.qwen3.rope import RotaryEmbedding


@dataclass(eq=False)
class VisionTower:
    kernels: Kernels
    spec: VisionSpec
    patch_proj: Module
    positions: Tensor  # [hidden, side, side]
    rope: RotaryEmbedding | None  # It is for half of a head. A patch's row turns one half, and its column the other.
    layers: list[EncoderLayer]
    norm: LayerNorm
    projector: Module
    cache: KVCache | None = None  # It grows to the largest image so far.
    pages: int = 0

    def encode(self, image: Image) -> Generator[None, None, Tensor]:
        """Run one of the image's pieces at a time, and pause between them. The result is [tokens, decoder's hidden]."""
        kernels = self.kernels
        x, rotation = self._embed(image)
        patches = len(x)
        row = Row(0, "encode", 0, [0] * patches, list(range(math.ceil(patches / PAGE_SIZE))), False, patches)
        whole = Batch.of([row])
        for layer in self.layers:
            blocks = []
            for first in range(0, patches, PIECE_PATCHES):
                if first or layer is not self.layers[0]:
                    yield
                if not first:
                    qkv = kernels.run(layer.project, kernels.native(x), rotation)
                # Other images may have used the cache meanwhile, so each piece stores all the K and V again.
                batch = replace(whole, outputs=np.arange(first, min(patches, first + PIECE_PATCHES)))
                outputs = None if batch.outputs_all else kernels.native(torch.from_numpy(batch.outputs))
                attend = self._cache(len(row.pages)).plan(batch)
                blocks.append(kernels.run(layer.finish, kernels.native(x), kernels.native(qkv), attend, outputs))
            x = torch.cat(blocks)
        squares = kernels.run(self.norm, kernels.native(x)).view(image.tokens, -1)  # [tokens, patches * hidden]
        return kernels.run(self.projector, kernels.native(squares))

    def _embed(self, image: Image) -> tuple[Tensor, Values | None]:
        """The input to the first layer, and the cosines and sines by which RoPE turns its patches."""
        kernels = self.kernels
        spec = self.spec
        grid = (image.rows * spec.merge_size, image.columns * spec.merge_size)  # In patches.
        pixels = torch.frombuffer(bytearray(image.pixels), dtype=torch.uint8).view(3, grid[0] * spec.patch_size, -1)
        mean, std = (torch.tensor(spec.processor[key]).view(-1, 1, 1) for key in ("image_mean", "image_std"))
        patches = self._by_square((pixels / 255 - mean) / std, spec.patch_size)  # [patches, 3 * patch size ** 2]
        x = kernels.run(self.patch_proj, kernels.native(patches.to(kernels.dtype)))
        stretched = functional.interpolate(self.positions[None], grid, mode="bilinear", align_corners=True)[0]
        x = x + self._by_square(stretched, 1).to(x)
        if not self.rope:
            return x, None
        places = self._by_square(torch.from_numpy(np.indices(grid)), 1).numpy()  # [patches, row or column]
        rotations = [self.rope(axis).unflatten(1, (2, -1)) for axis in places.T]  # Each is [patches, cos or sin, dim].
        return x, kernels.native(torch.cat(rotations, dim=2).flatten(1))

    def _by_square(self, planes: Tensor, side: int) -> Tensor:
        """[channels, height, width] -> [patches, channels * side * side], with each token's patches together."""
        channels, height, width = planes.shape
        merge = self.spec.merge_size
        cut = planes.reshape(channels, height // (merge * side), merge, side, width // (merge * side), merge, side)
        return cut.permute(1, 4, 2, 5, 0, 3, 6).reshape(-1, channels * side * side)

    def _cache(self, pages: int) -> KVCache:
        if self.cache and pages <= self.pages:
            return self.cache
        if self.cache:  # The backend's plans may keep the old pool itself for a while.
            self.cache.release(range(self.pages))
        self.cache = self.kernels.kv_cache(attention_spec(self.kernels, self.layers[0].heads), pages)
        self.pages = pages
        return self.cache
