"""The parts of `scripts/bench` that time nothing: the workloads, the floor, and the file of a model's real size."""

import importlib
from itertools import pairwise
from pathlib import Path

import pytest
from gguf import GGUFReader

from support.checkpoints import publish_hybrid, write_checkpoint
from support.gguf_files import SHAPES, write_gguf
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.cpu.vector.target import ISA
from vsgl.runtime.config import EngineConfig

FIGURES = {"read_gb_per_s": 1, "fp32_gflops": 1, "int16_gops": 2, "int8_gops": 4}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/bench")
    monkeypatch.setattr("floors.ISA", ISA.without_amx())
    return importlib.import_module


def test_each_of_an_agents_prompts_extends_the_last(script):
    load = script("load")
    prompts = [prompt for prompt, _ in load.draw_requests(load.WORKLOADS["agent"], seed=1)]
    assert [len(prompt) for prompt in prompts] == [8448, 8704, 8960, 9216, 9472]
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(prompts))


@pytest.mark.parametrize(("kind", "dtype", "gops"), [("Q4_K", "auto", 4), ("Q4_K", "float32", 1), ("F16", "auto", 1)])
def test_the_floor_counts_a_product_at_the_ceiling_of_its_own_type(script, tmp_path, kind, dtype, gops):
    file = write_gguf(write_checkpoint(tmp_path, **SHAPES["qwen3"]), tmp_path / "model.gguf", {"": kind})
    matrices = [one for one in GGUFReader(file).tensors if one.name.startswith("blk.0.") and len(one.shape) == 2]
    ceilings = script("ceilings").Ceilings(FIGURES)
    layers, _ = script("floors").token_costs(Checkpoint(file), EngineConfig(dtype=dtype), ceilings)
    assert layers[0].seconds == pytest.approx(2 * sum(one.n_elements for one in matrices) / (gops * 1e9))
    assert layers[0].weight_bytes == sum(one.n_bytes for one in matrices)


def test_the_floor_counts_a_chained_prompt_once(script, tiny_hybrid_moe):
    workload = script("load").Workload

    def floor(shape):
        ceilings = script("ceilings").Ceilings(FIGURES)
        return script("floors").seconds(Checkpoint(tiny_hybrid_moe), EngineConfig(), shape, ceilings)

    turns = workload(3, 1, (10, 10), (1, 1), prefixes=1, prefix_tokens=70, chained=True)
    assert floor(turns) == pytest.approx(floor(workload(1, 1, (100, 100), (1, 1))))
    assert floor(turns) > 0


def test_the_floor_is_the_same_in_a_hybrids_published_layout(script, tiny_hybrid_moe, tmp_path):
    ceilings = script("ceilings").Ceilings(FIGURES)
    plain, published = (
        script("floors").token_costs(Checkpoint(folder), EngineConfig(), ceilings)[0]
        for folder in (tiny_hybrid_moe, publish_hybrid(tiny_hybrid_moe, tmp_path))
    )
    assert [layer.seconds for layer in published] == pytest.approx([layer.seconds for layer in plain])
