"""What is read back from the panels against what went in, however the threads divide the work."""

import threading

import gguf
import numpy as np
import pytest
import torch

from support.gguf_files import LOSSLESS, Type, random_blocks
from vsgl.kernels import quantized_weight
from vsgl.kernels.cpu.backend import CpuKernels
from vsgl.kernels.cpu.loading_threads import LoadingThreads
from vsgl.kernels.precision import Precision
from vsgl.qwen3.sources.gguf_blocks import read_blocks

SIZES = (37, 0, 70, 5)  # No part but the first starts where a panel does.


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(quantized_weight, "CHUNK_WEIGHTS", 1)


def read_back(parts):
    return CpuKernels(2, Precision()).matrix(tuple(parts)).rows(np.arange(sum(SIZES)))


@pytest.mark.parametrize("name", LOSSLESS)
@pytest.mark.parametrize("inputs", [range(768), range(96, 640)], ids=str)
def test_fused_gguf_blocks_reach_their_panels_with_no_loss(name, inputs):
    data = random_blocks(name, (sum(SIZES), 768))
    rows = np.split(np.arange(len(data)), np.cumsum(SIZES)[:-1])
    parts = [read_blocks(name, data, own, 768).with_inputs(inputs) for own in rows]
    assert torch.equal(read_back(parts), torch.from_numpy(gguf.dequantize(data, Type[name]))[:, inputs])


@pytest.mark.parametrize("first", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("others", [torch.bfloat16, torch.float16])
def test_fused_floats_keep_their_values_whatever_their_types(first, others):
    first_part, *rest = torch.randn(sum(SIZES), 33, generator=torch.Generator().manual_seed(0)).split(SIZES)
    parts = [first_part.to(first), *(part.to(others) for part in rest)]
    assert torch.equal(read_back(parts), torch.cat([part.float() for part in parts]))


def test_every_thread_has_a_job_at_once_and_jobs_are_made_only_as_they_are_needed():
    all_three, made, seen = threading.Barrier(3, timeout=60), [], []

    def job():
        all_three.wait()
        seen.append(len(made))
        all_three.wait()

    LoadingThreads(3).run(made.append(number) or job for number in range(6))
    assert seen == [3, 3, 3, 6, 6, 6]


def test_an_error_on_another_thread_reaches_the_caller():
    both, caller = threading.Barrier(2, timeout=60), threading.current_thread()

    def job():
        both.wait()
        if threading.current_thread() is not caller:
            raise MemoryError

    with pytest.raises(MemoryError):
        LoadingThreads(2).run(iter([job, job]))


@pytest.mark.parametrize(
    ("name", "bits"), [("MXFP4", 4.25), ("Q2_K", 2.625), ("Q3_K", 3.5625), ("IQ2_XXS", 3.625), ("IQ3_S", 4.375)]
)
def test_narrow_types_are_held_in_few_bits(monkeypatch, name, bits):
    monkeypatch.setattr(quantized_weight, "CHUNK_WEIGHTS", 2**19)
    weight = read_blocks(name, random_blocks(name, (1024, 4096)), np.arange(1024), 4096)
    (panels,) = CpuKernels(2, Precision()).matrix(weight).packed.parts
    held = sum(array.nbytes for array in (panels.blocks, panels.scales, panels.subscales))
    assert 8 * held / (1024 * 4096) == pytest.approx(bits, rel=0.03)
