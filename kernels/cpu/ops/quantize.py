"""The former path of `kernels/quantize.py`."""

from vsgl.kernels.quantize import quantize as quantize
