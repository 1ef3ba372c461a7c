"""Adapters in one pass, against PEFT."""

import pytest
import torch

from support.lora import with_adapter
from support.oracle import TOLERANCE, random_tokens, reference_logits
from vsgl import ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.batch import Batch
from vsgl.protocol.messages import Row
from vsgl.qwen3.loader.lora import Adapter
from vsgl.runtime.config import EngineConfig
from vsgl.worker_proc.startup import load_model

SETTINGS = {"a": {}, "b": {"r": 20, "target_modules": ["v_proj", "up_proj"], "seed": 1}}


def as_adapter(name, peft_model):
    layers = {own: layer for own, layer in peft_model.base_model.model.named_modules() if hasattr(layer, "lora_A")}
    pairs = {
        own: (layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data * layer.scaling["default"])
        for own, layer in layers.items()
    }
    return Adapter(name, name, pairs)


def load(folder, adapters, **settings):
    return load_model(EngineConfig(device="cpu", **settings), Checkpoint(folder), adapters=adapters)[0]


def last_logits(model, requests):
    """One pass over each (adapter, tokens)."""
    rows = [
        Row(index, "prefill", 0, tokens, [2 * index, 2 * index + 1], True, adapter=adapter)
        for index, (adapter, tokens) in enumerate(requests)
    ]
    ends = torch.tensor([len(row.tokens) for row in rows]).cumsum(0) - 1
    return model.logits(model.forward(Batch.of(rows, ends.tolist()), model.new_cache(16), model.new_states(1)))


REQUESTS = [(adapter, random_tokens(7 + 5 * seed, seed)) for seed, adapter in enumerate(["", "a", "a", "b"])]


@pytest.mark.parametrize("name", ["tiny", "tiny_hybrid"])
@torch.no_grad()
def test_rows_with_different_adapters_and_with_none_each_have_pefts_logits(request, name):
    folder = request.getfixturevalue(name)
    models = {name: with_adapter(folder, **settings) for name, settings in SETTINGS.items()}
    adapters = [as_adapter(*pair) for pair in models.items()]
    expected = [
        models[adapter](torch.tensor([tokens])).logits[0, -1] if adapter else reference_logits(folder, tokens)[-1]
        for adapter, tokens in REQUESTS
    ]
    for backend in ("cpu", "torch"):
        logits = last_logits(load(folder, adapters, backend=backend, dtype="float32"), REQUESTS)
        torch.testing.assert_close(logits, torch.stack(expected), atol=TOLERANCE, rtol=0)


def test_on_quantised_weights_no_bit_depends_on_the_neighbours_adapters(tiny):
    adapters = [as_adapter(name, with_adapter(tiny, **settings)) for name, settings in SETTINGS.items()]
    model = load(tiny, adapters, quantization="int4")
    together = last_logits(model, REQUESTS)
    assert torch.equal(together, torch.cat([last_logits(model, [one]) for one in REQUESTS]))
    assert torch.equal(together[:1], last_logits(load(tiny, [], quantization="int4"), REQUESTS[:1]))
    assert not torch.allclose(together[1], last_logits(model, [("", REQUESTS[1][1])])[0], atol=0.1)


@pytest.mark.parametrize(
    ("module", "outputs", "reason"),
    [("lm_head", 333, "changes lm_head, but vsgl adapts only"), ("model.layers.1.mlp.up_proj", 9, "for another model")],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny, module, outputs, reason):
    with pytest.raises(ModelLoadError, match=f"the adapter mine .*{reason}"):
        load(tiny, [Adapter("mine", "1", {module: (torch.ones(4, 96), torch.ones(outputs, 4))})])
