"""LoRA adapters' files, in PEFT's format and in llama.cpp's. `qwen3/sources/adapter.py` reads their tensors."""

from contextlib import suppress
from pathlib import Path

from vsgl.checkpoint.adapters.gguf import read_gguf_adapter
from vsgl.checkpoint.adapters.peft import read_peft_adapter
from vsgl.checkpoint.adapters.stored import StoredAdapter
from vsgl.checkpoint.formats.gguf_header import read_header
from vsgl.checkpoint.formats.safetensors_folder import has_only_adapter


def open_adapter(path: Path) -> StoredAdapter:
    """`path` is a PEFT folder or a GGUF file. Whatever in it vsgl does not implement is a `ModelLoadError`."""
    return read_peft_adapter(path) if path.is_dir() else read_gguf_adapter(path)


def is_adapter(path: Path) -> bool:
    """A damaged file is taken for a model, whose reader will say what is wrong with it."""
    if path.is_dir():
        return has_only_adapter([file.name for file in path.iterdir()])
    with suppress(OSError, ValueError):
        return read_header(path).metadata.get("general.type") == "adapter"
    return False
