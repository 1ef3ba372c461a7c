"""Running an encoder on a worker in this process."""

from dataclasses import replace
from itertools import count, pairwise

import numpy as np
import torch

from support.encoders import CLS, SEP, VOCABULARY, reference_encoder
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.messages import Pooling, Row, Sampling, Step, Submit
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.encoder import load_encoder

MEAN = Pooling(modes=("mean",), normalizes=False, full_attention=True)


def some_input(length, seed=0):
    return [CLS, *np.random.default_rng(seed).integers(5, len(VOCABULARY), length - 2).tolist(), SEP]


def load(folder, **settings):
    runner, info, _ = load_encoder(EngineConfig(device="cpu", **{"dtype": "float32"} | settings), Checkpoint(folder))
    return runner, info


def pool(runner, inputs, task=MEAN, cuts=(0, None)):
    """All the inputs in one step, or in one for each run of layers."""
    pages = count(3)
    rows = [
        Row(number, "pool", 0, ids, [next(pages) for _ in ids[::16]], False, len(ids))
        for number, ids in enumerate(inputs)
    ]
    joined = [Submit(number, ids, Sampling(0, 0), task) for number, ids in enumerate(inputs)]
    for first, end in pairwise(cuts):
        layered = [replace(row, first_layer=first, end_layer=end) for row in rows]
        result = runner.run(Step(layered, joined=[] if first else joined))
    runner.run(Step(left=list(range(len(inputs))), release={"model attention": [3, 4]}))
    return [np.frombuffer(progress.pooled, "<f4") for progress in result.progress]


@torch.inference_mode()
def expected_mean(folder, ids):
    return reference_encoder(folder)(torch.tensor([ids])).last_hidden_state[0].mean(0).numpy()
