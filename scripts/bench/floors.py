"""The least time that a workload of load.py can take on this machine.

Each product is counted at the ceiling of the number type in which vsgl computes it. A prompt costs its arithmetic, but
for the last layer, whose result only its last token needs. A decode step costs its arithmetic or the reading of its
weights and KV, whichever takes longer.
"""

import math
import re
from typing import NamedTuple

import load
import torch
from ceilings import Ceilings, attention_type, gemm_type

from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.footprint import QUANTIZED_BYTES
from vsgl.checkpoint.spec import DeltaNetSpec, MoeSpec
from vsgl.kernels.cpu.vector.target import ISA
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.precision import choose_precision

DELTA_RULE_OPERATIONS = 6  # For each number of a state: a multiply-add to recall, one to update and one to read.


class TokenCost(NamedTuple):
    """What one token costs in a layer or in the head."""

    seconds: float = 0  # Its arithmetic, at the ceiling.
    weight_bytes: float = 0
    position_seconds: float = 0  # Attention adds these two for each position that the token sees.
    position_bytes: float = 0


def total(costs: list[TokenCost]) -> TokenCost:
    return TokenCost(*map(sum, zip(*costs, strict=True)))


def token_costs(checkpoint: Checkpoint, config: EngineConfig, ceilings: Ceilings) -> tuple[list[TokenCost], TokenCost]:
    """The cost of each layer, and that of the head."""
    spec = checkpoint.spec
    precision = choose_precision(config, "cpu", torch.device("cpu"), spec.storage.dtype or "float32", ISA)

    def matrix_cost(name: str, share: float = 1) -> TokenCost:
        tensor = checkpoint.tensors[name]
        weights = share * math.prod(tensor.shape)
        rate = ceilings.operations_per_second(gemm_type(precision, config.quantization or tensor.dtype))
        if config.quantization:
            return TokenCost(2 * weights / rate, weights * QUANTIZED_BYTES[config.quantization])
        return TokenCost(2 * weights / rate, share * (tensor.stop - tensor.start))

    matrices: list[list[TokenCost]] = [[] for _ in spec.layers]
    for name, tensor in checkpoint.tensors.items():
        found = re.match(r"model\.(?:language_model\.)*layers\.(\d+)\.", name)
        if found and int(found[1]) < len(spec.layers) and len(tensor.shape) > 1:
            mlp = spec.layers[int(found[1])].mlp
            # This counts one token's experts, so its bytes are too few for a batch.
            is_expert = isinstance(mlp, MoeSpec) and ".experts." in name
            matrices[int(found[1])].append(matrix_cost(name, mlp.experts_per_token / mlp.experts if is_expert else 1))

    layers = []
    for layer, own_matrices in zip(spec.layers, matrices, strict=True):
        if isinstance(layer.mixer, DeltaNetSpec):
            operations = DELTA_RULE_OPERATIONS * layer.mixer.key_dim * layer.mixer.value_width
            mixer = TokenCost(operations / ceilings.operations_per_second("fp32"))
        else:
            mixer = TokenCost(
                position_seconds=4
                * layer.mixer.query_width
                / ceilings.operations_per_second(attention_type(precision)),
                position_bytes=2 * layer.mixer.kv_width * precision.kv.itemsize,
            )
        layers.append(total([mixer, *own_matrices]))
    head = "embed_tokens.weight" if spec.tie_word_embeddings else "lm_head.weight"
    return layers, matrix_cost(next(name for name in checkpoint.tensors if name.endswith(head)))


def seconds(checkpoint: Checkpoint, config: EngineConfig, workload: load.Workload, ceilings: Ceilings) -> float:
    layers, head = token_costs(checkpoint, config, ceilings)
    prompt_token = total(layers[:-1])
    output_token = total([*layers, head])
    prefill = 0.0
    decode = 0.0
    decode_bytes = 0.0
    previous = 0
    for number, (prompt, length) in enumerate(load.draw_requests(workload, seed=0)):
        cached = workload.prefix_tokens if number >= workload.prefixes else 0
        new = range(previous if workload.chained else cached, len(prompt))
        previous = len(prompt)
        prefill += len(new) * prompt_token.seconds + sum(new) * prompt_token.position_seconds
        steps = range(len(prompt), len(prompt) + length - 1)
        decode += len(steps) * output_token.seconds + sum(steps) * output_token.position_seconds
        # A full batch shares each read of the weights, and of a prefix's KV.
        shared_bytes = output_token.weight_bytes + workload.prefix_tokens * output_token.position_bytes
        decode_bytes += len(steps) * shared_bytes / workload.concurrency
        decode_bytes += (sum(steps) - len(steps) * workload.prefix_tokens) * output_token.position_bytes
    reading = decode_bytes / ceilings.bytes_per_second
    if workload.concurrency > 1:  # One request's prompt can be computed while another's weights are read.
        return max(prefill + decode, reading)
    return prefill + max(decode, reading)
