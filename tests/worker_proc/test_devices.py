"""The device, backend and type that a worker picks on old hardware, which is played by patching what torch reports."""

import logging
import os
from types import SimpleNamespace

import pytest
import torch
from numba.core import config as numba_config

from support.servers import Launched
from vsgl import ModelLoadError, SamplingParams
from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.cpu.vector.target import Isa, probe_isa
from vsgl.kernels.precision import InputTypes, Precision
from vsgl.qwen3.sharding import SingleRank
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.devices import choose_device, default_dtype, make_kernels
from vsgl.worker_proc.precision import choose_precision

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
on_x86 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs an x86 compiler")


@pytest.fixture(autouse=True)
def log_everything(caplog):
    caplog.set_level(logging.INFO, "vsgl")


@pytest.fixture
def one_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)


@pytest.fixture
def old_driver(one_gpu, monkeypatch):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(torch.cuda, "init", refuse)


def test_auto_takes_a_gpu_that_works_unless_the_backend_or_the_ranks_rule_it_out(one_gpu, caplog):
    assert choose_device(EngineConfig(), 0) == CUDA
    assert choose_device(EngineConfig(backend="cpu"), 0) == CPU
    assert [choose_device(EngineConfig(tp=2), rank) for rank in (0, 1)] == [CPU, CPU]
    assert caplog.messages == ["using the CPU, since torch sees 1 GPUs for 2 ranks"]


def test_auto_with_an_old_driver_uses_the_cpu_and_says_why(old_driver, caplog):
    assert choose_device(EngineConfig(), 0) == CPU
    assert "using the CPU" in caplog.text and "too old (found version 11040)" in caplog.text


def test_cuda_with_an_old_driver_is_refused_with_the_reason(old_driver):
    with pytest.raises(ModelLoadError, match=r"too old.*--device cpu"):
        choose_device(EngineConfig(device="cuda"), 0)


@pytest.fixture
def gpu_of_capability(monkeypatch):
    """torch's own test for bf16 runs, on the properties given here. Tensors stay on the CPU."""

    def install(major):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=major))
        monkeypatch.setattr(torch, "tensor", lambda values, device: torch.as_tensor(values))

    return install


@pytest.mark.parametrize(
    ("major", "asked", "stored", "expected"),
    [
        (7, "auto", "bfloat16", torch.float16),  # A V100 has compute capability 7.0, and a T4 has 7.5.
        (8, "auto", "bfloat16", torch.bfloat16),
        (7, "bfloat16", "bfloat16", torch.bfloat16),
        (7, "auto", "float32", torch.float32),
    ],
)
def test_a_gpu_without_bf16_gets_fp16_by_default(gpu_of_capability, caplog, major, asked, stored, expected):
    gpu_of_capability(major)
    config = EngineConfig(dtype=asked)
    kernels = make_kernels(config, CUDA, default_dtype(config, CUDA, stored, SingleRank()), 1)
    assert kernels.dtype == kernels.precision.kv == expected
    assert ("using float16" in caplog.text) == (expected == torch.float16)


def test_a_new_gpu_follows_an_old_one_in_its_group(gpu_of_capability):
    gpu_of_capability(9)
    beside_an_old_gpu = SimpleNamespace(rank=1, all_reduce=lambda x: x + 1)
    assert default_dtype(EngineConfig(), CUDA, "bfloat16", beside_an_old_gpu) == "float16"


ZEN_3 = Isa(True, frozenset({"+avx2", "+sse4a"}))
ZEN_4 = Isa(True, ZEN_3.features | {"+avx512f", "+avx512bf16", "+avx512vnni"})
APPLE = Isa(False, frozenset({"+neon", "+dotprod"}))
XEON = Isa(True, ZEN_4.features - {"+sse4a"})
AMX = Isa(True, XEON.features | {"+amx-tile", "+amx-bf16", "+amx-int8"})


def test_a_register_is_as_wide_as_the_widest_that_the_cpu_has():
    neon = Isa(False, frozenset({"+neon"}))
    assert [isa.register_bits for isa in (neon, ZEN_3, ZEN_4)] == [128, 256, 512]


@pytest.mark.parametrize(
    ("isa", "stored", "kv", "inputs"),
    [
        (APPLE, "bfloat16", torch.float16, InputTypes(torch.float32, torch.int8, torch.int8)),
        (ZEN_3, "bfloat16", torch.int16, InputTypes(torch.float32, torch.int16, torch.int8)),
        (ZEN_4, "bfloat16", torch.int16, InputTypes(torch.bfloat16, torch.int8, torch.int8)),
        (ZEN_4, "float16", torch.int16, InputTypes(torch.float32, torch.int8, torch.int8)),
        (XEON, "bfloat16", torch.int16, InputTypes(torch.float32, torch.int8, torch.int8)),
        (AMX, "float16", torch.int16, InputTypes(torch.float32, torch.int8, torch.int8)),
    ],
)
def test_activations_are_rounded_for_the_dot_products_that_a_cpu_runs_fast(isa, stored, kv, inputs):
    expected = Precision(kv=kv, inputs=inputs, fp8_as=torch.bfloat16)
    assert choose_precision(EngineConfig(), "cpu", CPU, stored, isa) == expected
    assert choose_precision(EngineConfig(dtype="float32"), "cpu", CPU, stored, isa) == Precision()


@pytest.mark.parametrize("isa", [AMX, XEON])
def test_quantised_weights_are_widened_only_for_amx_and_if_bf16_is_asked_for(isa):
    precision = choose_precision(EngineConfig(dtype="bfloat16"), "cpu", CPU, "float16", isa)
    assert precision.inputs.widens_to_bf16 == (isa is AMX)


@pytest.mark.parametrize("settings", [{"dtype": "float16"}, {"quantization": "int4"}])
def test_fp8_that_will_be_rounded_again_is_widened_to_fp32(settings):
    precision = choose_precision(EngineConfig(**settings), "cpu", CPU, "bfloat16", ZEN_3)
    assert (precision.fp8_as, precision.quantization) == (torch.float32, settings.get("quantization"))


@pytest.fixture
def target(monkeypatch):
    def install(name, features=None):
        monkeypatch.setattr(numba_config, "CPU_NAME", name)
        monkeypatch.setattr(numba_config, "CPU_FEATURES", features)
        return probe_isa()

    return install


@on_x86
@pytest.mark.parametrize(
    ("name", "features", "lacks"),
    [
        ("nehalem", None, True),
        ("sandybridge", "", True),
        ("ivybridge", "", False),
        ("generic", "", True),
        ("generic", "+f16c", False),
        ("sapphirerapids", "", False),  # It widens with another instruction.
        ("haswell", "-f16c", True),  # A hypervisor can hide a feature.
    ],
)
def test_f16c_follows_from_the_name_and_the_features(target, name, features, lacks):
    assert target(name, features).converts_fp16 != lacks


@on_x86
def test_without_f16c_auto_is_the_torch_backend_and_says_why(target, caplog):
    isa = target("nehalem")
    assert not isinstance(make_kernels(EngineConfig(), CPU, "bfloat16", 1, isa=isa), CpuKernels)
    assert "torch backend" in caplog.text and "F16C" in caplog.text


@on_x86
@pytest.mark.parametrize(
    ("settings", "stored", "named"),
    [
        ({"backend": "cpu"}, "bfloat16", "F16C.*--backend torch"),
        ({"backend": "cpu", "dtype": "float32"}, "float16", "F16C.*--backend torch"),
        ({"backend": "cpu", "dtype": "float32", "quantization": "int8"}, "bfloat16", "F16C.*--backend torch"),
    ],
)
def test_without_f16c_settings_that_need_it_are_refused(target, settings, stored, named):
    isa = target("nehalem")
    with pytest.raises(ModelLoadError, match=named):
        make_kernels(EngineConfig(**settings), CPU, stored, 1, is_quantized="quantization" in settings, isa=isa)


@on_x86
def test_without_f16c_the_cpu_backend_can_be_had_where_nothing_is_fp16(target):
    isa = target("nehalem")
    assert isinstance(
        make_kernels(EngineConfig(backend="cpu", dtype="float32"), CPU, "bfloat16", 1, isa=isa), CpuKernels
    )


@on_x86
@pytest.mark.slow
def test_a_first_start_without_f16c_explains_itself_and_serves(tiny, tmp_path):
    host = {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CACHE_DIR": str(tmp_path)}
    with Launched(tiny, "--device", "cpu", env=os.environ | host) as server:
        params = SamplingParams(max_tokens=4, top_p=0.5, ignore_eos=True)
        assert len(server.ready().client.generate("the red fox", params).outputs[0].token_ids) == 4
        assert "F16C" in server.log and "compiling the CPU kernels" in server.log
