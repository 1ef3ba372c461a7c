"""What stops a worker from starting, and what it then says."""

import sys
from dataclasses import replace

import pytest
import torch
from torch.distributed import FileStore

from support.servers import free_ports
from support.stand_ins import make_args
from vsgl import EngineError, ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.messages import Layering, ModelInfo, Row, Step
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc import main, pool_sizes
from vsgl.worker_proc.collectives import join_group
from vsgl.worker_proc.devices import choose_device
from vsgl.worker_proc.startup import load_model


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"context_length": 2000}, "2,000.*1,024"),
        ({"kv_cache_tokens": 10**13}, "--kv-cache-tokens"),
        ({"kv_cache_dtype": "int8", "backend": "torch"}, "int8 needs the cpu backend, but this is torch"),
        ({"device": "mps", "backend": "cpu"}, "--backend torch"),
        pytest.param(
            {"device": "mps"}, "--device cpu", marks=pytest.mark.skipif(torch.mps.is_available(), reason="mps")
        ),
        ({"device": "cuda", "tp": 99}, f"99 ranks, but torch sees {torch.cuda.device_count()} GPUs"),
        ({"device": "cpu", "backend": "triton", "dtype": "bfloat16"}, "use float32 or float16"),
    ],
)
def test_settings_that_cannot_work_say_what_would(tiny, settings, named):
    with pytest.raises(ModelLoadError, match=named):
        load_model(config := EngineConfig(**settings), Checkpoint(tiny), choose_device(config, 0))


def pool_sizes_of(folder, **settings):
    _, info = load_model(EngineConfig(dtype="float32", backend="torch", **settings), Checkpoint(folder))
    return {spec.kind: spec.size for spec in info.caches}


def test_a_dense_models_pool_takes_the_gigabytes_that_it_is_given_but_no_more_than_are_free(tiny, monkeypatch):
    page_bytes = 16 * 2 * 2 * 2 * 32 * 4  # Tokens, layers, K and V, heads, their size, and fp32.
    assert pool_sizes_of(tiny, kv_cache_gb=0.002) == {"attention": 2_000_000 // page_bytes}
    assert pool_sizes_of(tiny, kv_cache_gb=0.002, kv_cache_tokens=160) == {"attention": 10}
    monkeypatch.setattr(pool_sizes, "free_memory", lambda: 1_000_000)
    assert pool_sizes_of(tiny, kv_cache_gb=0.002) == {"attention": 1_000_000 // page_bytes}


def test_a_hybrids_pages_and_states_share_the_gigabytes_that_they_are_given(tiny_hybrid, monkeypatch):
    page_bytes = 16 * 1 * 2 * 2 * 32 * 4
    # Two layers each have a matrix for each value head, and the last three inputs of their convolution.
    slot_bytes = 2 * (6 * 48 * 32 + 3 * (2 * 2 * 48 + 6 * 32)) * 4
    sizes = pool_sizes_of(tiny_hybrid, kv_cache_gb=0.002)
    assert sizes["state"] == 1_000_000 // slot_bytes
    assert sizes["attention"] == (2_000_000 - sizes["state"] * slot_bytes) // page_bytes
    monkeypatch.setattr(pool_sizes, "free_memory", lambda: 2_000_000)
    assert pool_sizes_of(tiny_hybrid, kv_cache_gb=50) == sizes


def test_without_triton_the_error_names_the_extra(tiny, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("vsgl.kernels.triton")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(ModelLoadError, match="needs triton; install vsgl with its gpu extra"):
        load_model(EngineConfig(backend="triton"), Checkpoint(tiny))


def test_ranks_on_different_kinds_of_device_refuse_to_meet(tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    args = make_args(tmp_path, tp=2, collectives="gloo")
    args.engine_core_folder.mkdir()
    first = FileStore(str(args.engine_core_folder / "rendezvous"), 2)
    first.set("device", "cuda")
    with pytest.raises(ModelLoadError, match="cpu here, but cuda on node 0"):
        join_group(replace(args, rank=1), torch.device("cpu"))


def test_a_closed_port_on_node_0_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(main, "RENDEZVOUS_SECONDS", 0.01)
    port = free_ports(3)
    with pytest.raises(EngineError, match=f":{port + 2}; is that port open"):
        main.connect(make_args(tmp_path, tp=2, nnodes=2, node_rank=1, dist_init_addr=f"127.0.0.1:{port}"))


def test_the_watchdog_allows_a_layered_row_the_time_of_only_its_layers():
    info = ModelInfo("cpu", "cpu", 1, 9, 999, (), attention_doubles_at=100, layering=Layering(41, 128))
    whole = Row(0, "prefill", 0, [0] * 100, [], sample=False)
    rows = [whole, replace(whole, end_layer=10), replace(whole, first_layer=20)]
    assert [main.max_step_seconds(Step([row]), 0.5, info) for row in rows] == [100, 25, 50]
