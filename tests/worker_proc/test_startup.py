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
from vsgl.worker_proc import main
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
