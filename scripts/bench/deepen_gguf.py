#!/usr/bin/env python3
"""Write a GGUF file of a model's real size, by repeating the layers of a slice of it.

    deepen_gguf.py SLICE.gguf LAYERS OUT.gguf

A slice hides what only size shows: the time to load, the peak of memory, and how few tokens a step holds once a step
is slow. 48 layers of `qwen3-moe-slice` as Q4_K_M are Qwen3-30B-A3B's 18.6 GB.
"""

import argparse
from pathlib import Path

import gguf
import numpy as np

# In a deep random model all tokens drift to one hidden state, and then to the same few experts. An embedding this much
# larger keeps them apart, so that a step reads as many experts as a real model's would.
EMBEDDING_SCALE = 5000
EMBEDDING_TYPE = gguf.GGMLQuantizationType.Q4_0


def enlarged(embedding: gguf.ReaderTensor) -> np.ndarray:
    parts = (gguf.dequantize(rows, embedding.tensor_type) for rows in np.array_split(embedding.data, 64))
    return np.concatenate([gguf.quantize(part * EMBEDDING_SCALE, EMBEDDING_TYPE) for part in parts])


def deepen(source: Path, layers: int, out: Path) -> None:
    reader = gguf.GGUFReader(source)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    architecture = metadata.pop("general.architecture")
    # A hybrid's file may end with a block for multi-token prediction, which stays the last.
    blocks = metadata[f"{architecture}.block_count"]
    period = blocks - metadata.get(f"{architecture}.nextn_predict_layers", 0)
    sources = [*(layer % period for layer in range(layers)), *range(period, blocks)]
    metadata[f"{architecture}.block_count"] = len(sources)
    if kinds := metadata.get(f"{architecture}.attention.recurrent_layers"):
        metadata[f"{architecture}.attention.recurrent_layers"] = [kinds[block] for block in sources]

    writer = gguf.GGUFWriter(out, architecture)
    for key, value in metadata.items():
        types = reader.fields[key].types
        writer.add_key_value(key, value, types[0], types[-1] if len(types) > 1 else None)
    has_own_head = any(tensor.name == "output.weight" for tensor in reader.tensors)
    for tensor in reader.tensors:
        if tensor.name == "token_embd.weight" and has_own_head:
            writer.add_tensor(tensor.name, enlarged(tensor), raw_dtype=EMBEDDING_TYPE)
        elif not tensor.name.startswith("blk."):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for layer, block in enumerate(sources):
        prefix = f"blk.{block}."
        for tensor in reader.tensors:
            if tensor.name.startswith(prefix):
                name = f"blk.{layer}.{tensor.name.removeprefix(prefix)}"
                writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("slice", type=Path)
    parser.add_argument("layers", type=int)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    deepen(args.slice, args.layers, args.out)
