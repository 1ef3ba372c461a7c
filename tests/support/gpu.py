"""The tests in `tests/gpu` use a GPU if there is one, and otherwise Triton's interpreter."""

from importlib.util import find_spec

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
