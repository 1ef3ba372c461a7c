"""Loading Gemma 4's per-layer embeddings. The ranks split the table, and each has the small matrices whole."""

from vsgl.qwen3.loader.shards import Shards
from vsgl.qwen3.loader.vocabulary import load_table
from vsgl.qwen3.per_layer import PerLayerEmbedding, PerLayerInput


def load_per_layer_embedding(shards: Shards) -> PerLayerEmbedding:
    width = shards.spec.per_layer_width
    total = width * len(shards.spec.layers)
    return PerLayerEmbedding(
        shards.kernels,
        table=load_table(shards, "model.embed_tokens_per_layer", total),
        projection=shards.kernels.matrix(shards.outputs("model.per_layer_model_projection", total, range(total))),
        norm=shards.norm("model.per_layer_projection_norm", width),
        width=width,
    )


def load_per_layer_input(shards: Shards, name: str, number: int) -> PerLayerInput:
    width = shards.spec.per_layer_width
    return PerLayerInput(
        shards.kernels,
        number,
        gate=shards.column_parallel((f"{name}.per_layer_input_gate", width, range(width))),
        projection=shards.to_hidden(f"{name}.per_layer_projection", width, range(width)),
        norm=shards.norm(f"{name}.post_per_layer_input_norm"),
    )
