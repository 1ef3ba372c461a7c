"""Loading the dense layers that follow pooling. They are small, so each rank has them whole, and none is quantised."""

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.config.pooling import DENSE_WEIGHTS
from vsgl.checkpoint.formats.small_files import blaming
from vsgl.checkpoint.model_task import pooling_modes
from vsgl.kernels.interface import Kernels
from vsgl.protocol.errors import ModelLoadError
from vsgl.qwen3.pooler import Dense
from vsgl.qwen3.weights import Weights


def load_dense_modules(checkpoint: Checkpoint, kernels: Kernels) -> list[Dense]:
    """sentence-transformers keeps each one's weights in its own folder."""
    layers = []
    inputs = len(pooling_modes(checkpoint)) * checkpoint.spec.hidden_size
    for config in checkpoint.pooling.dense:
        name = f"{config.folder}/{DENSE_WEIGHTS}"
        origin = checkpoint.format.origin_of(name)
        try:
            tensors = load_file(checkpoint.folder / name)
        except (OSError, SafetensorError) as error:
            raise ModelLoadError(f"cannot read {origin}, and vsgl reads no .bin file in its place: {error}") from None
        with blaming(origin):
            weight = tensors["linear.weight"]
            bias = tensors.get("linear.bias", torch.zeros(config.outputs))
            if (weight.shape, bias.shape) != ((config.outputs, inputs), (config.outputs,)):
                raise ValueError(f"its weight has shape {list(weight.shape)}, not {[config.outputs, inputs]}")
        layers.append(_dense(kernels, weight, bias, config.activation))
        inputs = config.outputs
    return layers


def load_classifier(checkpoint: Checkpoint, weights: Weights, kernels: Kernels) -> list[Dense]:
    """An encoder's score comes from its first token, through the pooler and the classifier."""
    hidden = checkpoint.spec.hidden_size
    parts = [("encoder.pooler", hidden, "Tanh"), ("encoder.classifier", 1, checkpoint.pooling.score_activation)]
    return [
        _dense(
            kernels, weights.read(f"{name}.weight", [size, hidden]), weights.read(f"{name}.bias", [size]), activation
        )
        for name, size, activation in parts
    ]


def _dense(kernels: Kernels, weight: Tensor, bias: Tensor, activation: str) -> Dense:
    matrix = kernels.matrix(weight, exact=True)
    return Dense(kernels, matrix, bias.to(torch.float32, copy=True), getattr(torch.nn, activation)())
