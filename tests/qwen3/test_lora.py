"""Adapters from their files and in one pass, against PEFT."""

import pytest
import torch

from support.checkpoints import NEXT, write_checkpoint
from support.gguf_files import write_gguf, write_gguf_adapter
from support.lora import with_adapter
from support.oracle import TOLERANCE, random_tokens, reference_logits
from vsgl import Engine, ModelLoadError, SamplingParams
from vsgl.checkpoint.adapters import open_adapter
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.kernels.batch import Batch
from vsgl.protocol.messages import Row
from vsgl.qwen3.loader.lora import Adapter, served_together
from vsgl.qwen3.sources.adapter import read_adapter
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


def test_an_adapter_keeps_its_key_unless_another_moves_its_columns():
    def key_beside(*ranks):
        pairs = [{"q_proj": (torch.ones(rank, 8), torch.ones(8, rank))} for rank in (4, *ranks)]
        adapters = served_together([Adapter(str(number), str(number), one) for number, one in enumerate(pairs)])
        assert len({adapter.digest for adapter in adapters}) == len(pairs)
        return adapters[0].digest

    assert key_beside() == key_beside(4, 2) != key_beside(5, 2) == key_beside(2, 5)


@pytest.mark.parametrize(
    ("module", "outputs", "reason"),
    [("lm_head", 333, "changes lm_head, but vsgl adapts only"), ("model.layers.1.mlp.up_proj", 9, "for another model")],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny, module, outputs, reason):
    with pytest.raises(ModelLoadError, match=f"the adapter mine .*{reason}"):
        load(tiny, [Adapter("mine", "1", {module: (torch.ones(4, 96), torch.ones(outputs, 4))})])


def assert_gives_pefts_logits(base, path, peft_model, tolerance=TOLERANCE):
    adapter = read_adapter("mine", open_adapter(path), Checkpoint(base))
    tokens = random_tokens(20, seed=0)
    logits = last_logits(load(base, [adapter], dtype="float32"), [(adapter.digest, tokens)])
    with torch.no_grad():
        torch.testing.assert_close(logits, peft_model(torch.tensor([tokens])).logits[:, -1], atol=tolerance, rtol=0)


def test_each_module_has_the_scale_that_peft_gives_it(tiny, tmp_path):
    patterns = {"rank_pattern": {"q_proj": 4, r"1\.mlp\.up_proj": 12}, "alpha_pattern": {r"layers\.0\..*": 3}}
    peft_model = with_adapter(tiny, use_rslora=True, lora_alpha=5, **patterns)
    peft_model.save_pretrained(tmp_path)
    assert_gives_pefts_logits(tiny, tmp_path, peft_model)


@pytest.mark.parametrize("family", ["llama", "hybrid", "next"])
def test_an_adapter_in_either_format_fits_a_model_in_either_format(family, tiny_hybrid, tmp_path):
    shapes = {"llama": {"model_type": "llama"}, "next": NEXT | {"mlp_only_layers": [], "norm_topk_prob": True}}
    folder = write_checkpoint(tmp_path / "base", **shapes[family]) if family in shapes else tiny_hybrid
    peft_model = with_adapter(folder, target_modules=r".*_attn\..*proj.*")
    peft_model.save_pretrained(tmp_path / "peft")
    adapters = [tmp_path / "peft", write_gguf_adapter(folder, tmp_path / "peft", tmp_path / "adapter.gguf")]
    for base in (folder, write_gguf(folder, tmp_path / "base.gguf", {"": "F32"})):
        for adapter in adapters:
            assert_gives_pefts_logits(base, adapter, peft_model)


def test_a_quantised_adapter_is_read(tiny, tmp_path):
    peft_model = with_adapter(tiny, target_modules=["v_proj"])
    peft_model.save_pretrained(tmp_path)
    assert_gives_pefts_logits(tiny, write_gguf_adapter(tiny, tmp_path, tmp_path / "a.gguf", "Q8_0"), peft_model, 0.05)


def test_an_adapter_whose_training_failed_is_refused(tiny, tmp_path):
    peft_model = with_adapter(tiny)
    peft_model.base_model.model.model.layers[1].mlp.up_proj.lora_B["default"].weight.data[3] = torch.nan
    peft_model.save_pretrained(tmp_path)
    with pytest.raises(ModelLoadError, match=r"not finite in model\.layers\.1\.mlp\.up_proj"):
        read_adapter("mine", open_adapter(tmp_path), Checkpoint(tiny))


@pytest.mark.slow
def test_an_adapter_given_as_the_model_has_pefts_logprobs_on_two_ranks(tiny_hybrid, tmp_path):
    peft_model = with_adapter(tiny_hybrid)
    peft_model.save_pretrained(tmp_path)
    prompt = random_tokens(50, seed=0)
    with Engine(tmp_path, tp=2, dtype="float32", chunked_prefill_size=19) as engine:
        output = engine.generate(prompt, SamplingParams(max_tokens=5, ignore_eos=True, logprobs=0)).outputs[0]
    with torch.no_grad():
        expected = peft_model(torch.tensor([prompt + output.token_ids])).logits[0, 49:].log_softmax(-1)
    wanted = [row[token].item() for row, token in zip(expected, output.token_ids, strict=False)]
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(wanted, abs=TOLERANCE)
