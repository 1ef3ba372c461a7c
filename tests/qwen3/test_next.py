"""Qwen3-Next against transformers, from a folder and from GGUF."""

import numpy as np
import pytest
from gguf import GGUFReader

from support.checkpoints import NEXT, write_checkpoint
from support.gguf_files import write_gguf
from support.logits import assert_same_logits
from support.oracle import assert_matches_transformers, random_tokens
from vsgl import Engine, SamplingParams


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("next"), **NEXT)


def test_a_folder_gives_transformers_logits(model):
    assert_same_logits(model)


def test_a_gguf_file_agrees_with_its_projections_fused_or_apart(tmp_path):
    folder = write_checkpoint(tmp_path / "source", **NEXT | {"mlp_only_layers": [], "norm_topk_prob": True})
    older = write_gguf(folder, tmp_path / "older.gguf", {"": "F32"})
    assert_same_logits(older, folder)
    tensors = {}
    for tensor in GGUFReader(older).tensors:
        if tensor.name.endswith("ssm_in.weight"):
            q, k, v, z = (part.reshape(-1, 96) for part in np.split(tensor.data.reshape(2, -1, 96), [48, 96, 192], 1))
            block = tensor.name.removesuffix("ssm_in.weight")
            tensors |= {
                tensor.name: None,
                f"{block}attn_qkv.weight": np.vstack([q, k, v]),
                f"{block}attn_gate.weight": z,
            }
    assert len(tensors) == 6
    assert_same_logits(write_gguf(folder, tmp_path / "newer.gguf", {"": "F32"}, tensors=tensors), folder)


@pytest.mark.slow
@pytest.mark.parametrize("tp", [2, 3])
def test_several_ranks_give_transformers_logits(model, tp):
    params = SamplingParams(max_tokens=5, temperature=0, logprobs=3, prompt_logprobs=1)
    with Engine(model, tp=tp, dtype="float32", chunked_prefill_size=19) as engine:
        assert_matches_transformers(model, engine.generate(random_tokens(50, seed=0), params))
