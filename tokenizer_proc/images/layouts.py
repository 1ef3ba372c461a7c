"""How a model wants a picture: at what size, in how many tiles, and with what text around their placeholders.

transformers' own processors do the resizing, so the pixels are those that the model was trained on. They stay bytes
here, which are a quarter of the size of floats, and the workers scale and normalise them.
"""

import math
from copy import deepcopy
from typing import Any, Protocol

import numpy as np
import transformers
from numpy.typing import NDArray
from PIL import Image

from vsgl.checkpoint.spec import VisionSpec
from vsgl.protocol.errors import InvalidRequestError

Pixels = NDArray[np.uint8]  # [3, height, width]
AS_BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}
# This is what is done to every picture, so a processor's config must not say otherwise.
FIXED_SETTINGS = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}


class Layout(Protocol):
    default_budget: int  # In tokens. It is chosen so that a CPU encodes a picture in seconds.

    def arrange(self, picture: Image.Image, budget: int) -> tuple[list[Pixels], list[str]]:
        """Returns the tiles, and the texts that go before, between and after their runs of placeholders."""


class WholeLayout:
    """Qwen's tower takes a picture whole and in its own shape. The template has written the text around it."""

    default_budget = 1024

    def __init__(self, vision: VisionSpec) -> None:
        self.side = vision.token_side
        self.processor = _processor("Qwen2VLImageProcessorPil", vision)

    def arrange(self, picture: Image.Image, budget: int) -> tuple[list[Pixels], list[str]]:
        side = self.side
        most = min(self.processor.size["longest_edge"], budget * side**2)
        size = {"shortest_edge": min(self.processor.size["shortest_edge"], most), "longest_edge": most}
        # With one patch for each token, the size is the same, and the patches are simple to join again.
        output = self.processor(picture, size=size, patch_size=side, merge_size=1, temporal_patch_size=1, **AS_BYTES)
        _, rows, columns = output["image_grid_thw"][0]
        patches = output["pixel_values"].astype(np.uint8).reshape(rows, columns, 3, side, side)
        return [patches.transpose(2, 0, 3, 1, 4).reshape(3, rows * side, columns * side)], ["", ""]


class TiledLayout:
    """SmolVLM's tower takes squares of one size. It gets a grid of them, and then the whole picture in one more."""

    BORDER = "<fake_token_around_image>"

    def __init__(self, vision: VisionSpec) -> None:
        self.side = vision.position_side * vision.patch_size
        self.tile_tokens = (self.side // vision.token_side) ** 2
        self.default_budget = (2 * 2 + 1) * self.tile_tokens
        self.processor = _processor("Idefics3ImageProcessorPil", vision, max_image_size={"longest_edge": self.side})

    def arrange(self, picture: Image.Image, budget: int) -> tuple[list[Pixels], list[str]]:
        across = math.isqrt(max(1, budget // self.tile_tokens - 1))
        size = {"longest_edge": min(self.processor.size["longest_edge"], across * self.side)}
        output = self.processor(picture, size=size, do_pad=False, return_row_col_info=True, **AS_BYTES)
        texts = [""]
        for row in range(1, output["rows"][0][0] + 1):
            for column in range(1, output["cols"][0][0] + 1):
                texts[-1] += f"{self.BORDER}<row_{row}_col_{column}>"
                texts.append("")
            texts[-1] += "\n"
        texts[-1] += ("\n" if len(texts) > 1 else "") + f"{self.BORDER}<global-img>"
        return list(output["pixel_values"][0]), [*texts, self.BORDER]


LAYOUTS: dict[str, type[WholeLayout | TiledLayout]] = {
    "Qwen2VLImageProcessor": WholeLayout,
    "Idefics3ImageProcessor": TiledLayout,
}


def load_layout(vision: VisionSpec) -> Layout:
    return LAYOUTS[vision.processor["image_processor_type"]](vision)


def _processor(name: str, vision: VisionSpec, **required: object) -> Any:
    for key, value in (FIXED_SETTINGS | required).items():
        given = vision.processor.get(key, value)
        if not (math.isclose(given, 1 / 255, rel_tol=1e-6) if isinstance(given, float) else given == value):
            raise InvalidRequestError(
                f"this model cannot take images, since its image processor has {key} = {given}, "
                f"and only {value} is supported"
            )
    return getattr(transformers, name).from_dict(deepcopy(vision.processor))  # Its module is imported only now.
