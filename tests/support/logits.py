"""vsgl's logits for a checkpoint, with no engine around the model."""

import itertools

import torch

from support.oracle import TOLERANCE, random_tokens, reference_logits
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.batch import Batch
from vsgl.protocol.messages import Row
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.startup import load_model


def our_logits(folder, tokens, backend="cpu", dtype="float32", quantization=None):
    """A prefill in two chunks, then decode steps."""
    model, _ = load_model(
        EngineConfig(backend=backend, dtype=dtype, device="cpu", quantization=quantization), Checkpoint(folder)
    )
    cache, pages = model.new_cache(34), [5, 1, 7, 0, 3, 2, *range(8, 34)]
    cuts = [0, 21, *range(len(tokens) - 3, len(tokens) + 1)]
    states, slots = model.new_states(3), dict(zip(cuts, [0, 2, 2, 0, 1, 1], strict=True))
    rows = [Row(0, "prefill", a, tokens[a:b], pages, True, states=slots) for a, b in itertools.pairwise(cuts)]
    return torch.cat([model.logits(model.forward(Batch.of([row]), cache, states)) for row in rows]).float()


def assert_same_logits(folder, reference=None):
    tokens = random_tokens(90, seed=1)
    expected = reference_logits(reference or folder, tokens)
    for backend in ("cpu", "torch"):
        torch.testing.assert_close(our_logits(folder, tokens, backend), expected, atol=TOLERANCE, rtol=0)
