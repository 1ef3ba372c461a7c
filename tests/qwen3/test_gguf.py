"""GGUF files against `gguf` and transformers: each type's values, each family's logits, and files that are bad."""

import random
from contextlib import suppress

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from support.checkpoints import END_OF_TEXT, HYBRID, IM_END, make_tokenizer, write_checkpoint
from support.gguf_files import LOSSLESS, MIX, SHAPES, Type, random_blocks, write_gguf
from support.logits import assert_same_logits, our_logits
from support.oracle import TOLERANCE, random_tokens, reference_logits
from vsgl import ModelLoadError
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.checkpoint.formats.gguf_header import FLOAT_TYPES, NATIVE_TYPES, read_header
from vsgl.kernels.precision import Precision
from vsgl.kernels.quantized_weight import widen
from vsgl.launcher.preflight import find_checkpoint
from vsgl.protocol.calls import Chat
from vsgl.qwen3.sources.gguf_blocks import BLOCK_TYPES, read_blocks
from vsgl.qwen3.weights import Weights
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.tokenizer import Tokenizer
from vsgl.worker_proc.startup import load_model

FLOATS = {"": "F32"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: write_checkpoint(tmp_path_factory.mktemp(name), **shape) for name, shape in SHAPES.items()}


@pytest.fixture
def write(folders, tmp_path):
    return lambda family="qwen3", **options: write_gguf(folders[family], tmp_path / "model.gguf", **options)


def start(path):
    """All that a start reads of the file, with no processes."""
    config = EngineConfig(model=str(path), backend="torch", device="cpu", kv_cache_tokens=64)
    checkpoint = find_checkpoint(config)
    checkpoint.write_small_files(path.parent)
    assert checkpoint.sampling_defaults is not None
    return load_model(config, checkpoint)


@pytest.mark.parametrize("name", LOSSLESS)
def test_each_types_values_are_exactly_those_of_gguf_in_any_slice(name):
    data, rows = random_blocks(name, (40, 768)), np.arange(39, 4, -1)
    expected = torch.from_numpy(gguf.dequantize(data, Type[name])[rows])
    weight = read_blocks(name, data, rows, 768)
    for inputs in (range(768), range(256, 512), range(96, 640), range(384, 768), range(40, 300), range(32, 32)):
        assert torch.equal(widen(weight.with_inputs(inputs)), expected[:, inputs])


def test_the_types_that_a_header_knows_by_itself_are_those_with_a_reader_and_have_ggufs_sizes():
    kinds = [Type[name] for name in (*FLOAT_TYPES, *BLOCK_TYPES)]
    assert {kind.value: (kind.name, *gguf.GGML_QUANT_SIZES[kind]) for kind in kinds} == NATIVE_TYPES


@pytest.mark.parametrize("family", SHAPES)
def test_logits_match_transformers_on_the_same_file(write, family):
    assert_same_logits(write(family))


@pytest.mark.parametrize(("family", "kind"), [("qwen3", "F32"), ("qwen3moe", "F32"), ("llama", "BF16")])
def test_a_file_of_floats_gives_the_logits_of_the_checkpoint_that_it_came_from(folders, write, family, kind):
    path = write(family, types={"": kind})
    assert_same_logits(path, reference=folders[family])
    tokens = random_tokens(30, seed=0)
    assert torch.equal(*(our_logits(model, tokens, "torch", quantization="int4") for model in (path, folders[family])))


def test_a_damaged_merge_is_refused_when_the_tokenizer_loads(write, tmp_path):
    Checkpoint(write(metadata={"tokenizer.ggml.merges": ["no such"]})).write_small_files(tmp_path)
    with pytest.raises(ModelLoadError, match=r"cannot load the tokenizer.*out of vocabulary"):
        Tokenizer(Checkpoint(tmp_path))


def test_quantised_tensors_are_not_rounded_again(write):
    path, tokens = write(), random_tokens(30, seed=0)
    assert torch.equal(our_logits(path, tokens, "torch", quantization="int4"), our_logits(path, tokens, "torch"))


def test_fused_gate_and_up_experts_are_read_like_separate_ones(folders, write, tmp_path):
    apart = {tensor.name: tensor.data for tensor in gguf.GGUFReader(write("qwen3moe", types=FLOATS)).tensors}
    changes = {}
    for layer in ("blk.0", "blk.1"):
        halves = [f"{layer}.ffn_{half}_exps.weight" for half in ("gate", "up")]
        changes |= dict.fromkeys(halves) | {f"{layer}.ffn_gate_up_exps.weight": np.hstack([apart[h] for h in halves])}
    fused = write_gguf(folders["qwen3moe"], tmp_path / "fused.gguf", FLOATS, tensors=changes)
    assert_same_logits(fused, reference=folders["qwen3moe"])


@pytest.mark.parametrize("changes", [{}, {"model_type": "llama"}, {"model_type": "qwen2"}, HYBRID], ids=str)
def test_fused_q_k_and_v_are_read_like_separate_ones(tmp_path, changes):
    folder = write_checkpoint(tmp_path / "model", **changes)
    apart = {one.name: one.data for one in gguf.GGUFReader(write_gguf(folder, tmp_path / "a.gguf", FLOATS)).tensors}
    tensors = {}
    for query in [name for name in apart if ".attn_q." in name]:
        names = [query.replace("attn_q", f"attn_{one}") for one in "qkv"]
        tensors |= dict.fromkeys(names)
        tensors[query.replace("attn_q", "attn_qkv")] = np.concatenate([apart[name] for name in names])
    assert tensors
    assert_same_logits(write_gguf(folder, tmp_path / "fused.gguf", FLOATS, tensors=tensors), reference=folder)


def test_fused_q_k_and_v_may_be_quantised(write):
    tensors = {f"blk.1.attn_{one}.weight": None for one in "qkv"} | {"blk.1.attn_qkv.weight": np.ones((384, 256))}
    path = write(tensors=tensors)
    (fused,) = [one for one in gguf.GGUFReader(path).tensors if "qkv" in one.name]
    ours = Weights(Checkpoint(path), Precision()).read("model.layers.1.self_attn.k_proj.weight", [64, 256])
    assert torch.equal(ours, torch.from_numpy(gguf.dequantize(fused.data, Type.Q4_K)[256:320]))


def test_keys_that_change_nothing_pass(folders, write):
    own = {"attention.causal": True, "attention.sliding_window": 0, "attention.scale": 32**-0.5, "logit_scale": 1.0}
    own |= {"attention.value_length": 32, "expert_gating_func": 1, "expert_weights_norm": True}
    own |= {"attention.head_count_kv": [2, 2], "rope.scaling.finetuned": True, "quantize.imatrix.file": "a"}
    metadata = {f"qwen3moe.{key}": value for key, value in own.items()}
    metadata |= {"quantize.imatrix.chunks_count": 9, "mradermacher.convert_type": "hf", "general.finetune": "rope"}
    assert_same_logits(write("qwen3moe", types=FLOATS, metadata=metadata), reference=folders["qwen3moe"])


def test_a_file_may_say_that_the_routers_weights_are_not_normalised(tmp_path):
    folder = write_checkpoint(tmp_path / "model", **SHAPES["qwen3moe"] | {"norm_topk_prob": False})
    assert_same_logits(write_gguf(folder, tmp_path / "a.gguf", FLOATS, {"qwen3moe.norm_top_k_prob": False}), folder)


def test_yarn_and_llama_3s_rope_come_from_the_file(tmp_path):
    stretch = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
    yarn = write_checkpoint(tmp_path / "yarn", rope_parameters=stretch | {"rope_type": "yarn"})
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 256, "yarn_attn_factor": 0.87}
    metadata = {f"qwen3.rope.scaling.{key}": value for key, value in keys.items()}
    assert_same_logits(write_gguf(yarn, tmp_path / "yarn.gguf", FLOATS, metadata), reference=yarn)

    linear = write_checkpoint(
        tmp_path / "linear", rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
    )
    for key in ("qwen3.rope.scale_linear", "qwen3.rope.scaling.factor"):
        assert_same_logits(write_gguf(linear, tmp_path / f"{key}.gguf", FLOATS, {key: 4.0}), reference=linear)

    bands = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    llama = write_checkpoint(tmp_path / "llama", model_type="llama", rope_parameters=stretch | bands)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(llama))
    divisors = {"rope_freqs.weight": (1e4 ** -(torch.arange(16) / 16) / scaled).numpy()}
    assert_same_logits(write_gguf(llama, tmp_path / "llama.gguf", FLOATS, tensors=divisors), reference=llama)


def test_another_type_is_held_as_int8_and_the_log_says_so(write, caplog):
    data = random_blocks("TQ2_0", (20, 512))
    exact = torch.from_numpy(gguf.dequantize(data, Type.TQ2_0))
    half_a_step = exact.view(20, -1, 32).abs().amax(2).repeat_interleave(32, 1) / 253
    assert ((widen(read_blocks("TQ2_0", data, np.arange(20), 512)) - exact).abs() <= half_a_step).all()
    start(write(types=MIX | {"attn_k": "IQ1_S", "ffn_gate": "TQ2_0"}))
    assert "no kernel for IQ1_S, TQ2_0, so it holds those tensors as int8" in caplog.text


def test_stop_tokens_and_sampling_defaults_come_from_the_file(write):
    checkpoint = Checkpoint(write(metadata={"general.sampling.temp": 0.6, "general.sampling.top_k": 20}))
    assert checkpoint.eos_ids == {IM_END, END_OF_TEXT}
    assert (checkpoint.sampling_defaults.temperature, checkpoint.sampling_defaults.top_k) == (0.6, 20)


def tokenizer_of(path):
    Checkpoint(path).write_small_files(path.parent)
    return Tokenizer(Checkpoint(path.parent))


def test_an_ordinary_token_that_pads_stays_ordinary(write):
    original = make_tokenizer()
    letter = original.convert_tokens_to_ids("h")
    tokenizer = tokenizer_of(write(metadata={"tokenizer.ggml.padding_token_id": letter}))
    assert tokenizer.encode("hello the") == original.encode("hello the") and letter not in tokenizer.special_ids


@pytest.mark.parametrize("start_of_template", ["", "{{ bos_token }}", "<|endoftext|>"])
def test_a_chat_starts_with_one_bos_and_takes_the_template_for_tools(write, start_of_template):
    metadata = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": END_OF_TEXT}
    metadata["tokenizer.chat_template"] = start_of_template + "{{ messages[0].content }}"
    metadata["tokenizer.chat_template.tool_use"] = start_of_template + "{{ tools[0].function.name }}"
    template, messages = tokenizer_of(write(metadata=metadata)).template, [{"role": "user", "content": "hello"}]
    assert template.render(Chat(messages=messages)) == "<|endoftext|>hello"
    tools = [{"type": "function", "function": {"name": "weather"}}]
    assert template.render(Chat(messages=messages, tools=tools)) == "<|endoftext|>weather"


def test_a_rank_may_have_none_of_a_matrixs_inputs(write):
    weights = Weights(Checkpoint(write()), Precision())
    shard = weights.matrix("model.layers.0.mlp.down_proj.weight", [256, 512], range(256), range(512, 512))
    assert widen(shard).shape == (256, 0)


def test_any_shard_stands_for_the_model_and_a_missing_one_is_named(folders, write, tmp_path):
    write(types=FLOATS, split_max_tensors=10)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    tokens = random_tokens(30, seed=0)
    expected = reference_logits(folders["qwen3"], tokens)
    torch.testing.assert_close(our_logits(second, tokens, "torch"), expected, atol=TOLERANCE, rtol=0)
    third.unlink()
    with pytest.raises(ModelLoadError, match=f"cannot read {third}: No such file"):
        start(first)
    with pytest.raises(ModelLoadError, match="the model has 3 files; keep them together"):
        start(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [
        ({"general.architecture": "gemma2"}, "architecture 'gemma2' is not supported; vsgl runs qwen3, "),
        ({"general.architecture": "clip"}, "is a vision projector"),
        ({"general.type": "adapter"}, "is a LoRA adapter"),
        ({"general.alignment": "wide"}, "general.alignment is 'wide'"),
        ({"tokenizer.ggml.pre": "new"}, "pre-tokenizer 'new' is not supported; vsgl knows qwen2, "),
        ({"tokenizer.ggml.pre": None}, "too old to name its pre-tokenizer"),
        ({"tokenizer.ggml.model": "t5"}, "tokenizer 't5' is not supported"),
        ({"tokenizer.ggml.token_type": [1]}, "333 tokens, but 1 token types"),
        ({"tokenizer.ggml.eos_token_id": 999}, "a special token has the id 999"),
        ({"qwen3.block_count": None}, "has no 'qwen3.block_count'"),
        ({"qwen3.block_count": 1}, "the GGUF header gives 1 layers"),
        ({"qwen3.feed_forward_length": 256}, r"has shape \[512, 256\], but the GGUF header implies \[256, 256\]"),
        ({"qwen3.rope.dimension_count": 16}, "rope.dimension_count 16 is not supported"),
        ({"qwen3.attention.sliding_window": 64}, "qwen3.attention.sliding_window 64 is not supported"),
        ({"qwen3.attention.causal": False}, "qwen3.attention.causal False is not supported"),
        ({"qwen3.attention.scale": 1.0}, "qwen3.attention.scale 1.0 is not supported"),
        ({"qwen3.final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0 is not supported"),
        ({"qwen3.ssm.state_size": 16}, "qwen3.ssm.state_size 16 is not supported"),
        ({"qwen3.something_new": 0}, "qwen3.something_new 0 is not supported"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version 1 is not supported"),
        ({"qwen3.attention.head_count_kv": [0, 2]}, "layers that differ in num_key_value_heads"),
        ({"qwen3.expert_count": 8}, "a qwen3 model with experts is not supported"),
    ],
)
def test_a_file_that_cannot_run_is_refused_with_its_reason(write, metadata, reason):
    with pytest.raises(ModelLoadError, match=reason):
        start(write(metadata=metadata))


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        ({"blk.0.attn_q.bias": np.ones(256, np.float32)}, r"has model\.layers\.0\.self_attn\.q_proj\.bias, for which"),
        ({"blk.0.ffn_up_exps.weight": np.ones(256, np.float32)}, r"mlp\.experts has the shape \[256\]"),
        ({"extra.weight": np.ones(4, np.int16)}, "type I16, which the gguf package cannot read"),
        ({"blk.0.attn_qkv.weight": np.ones((8, 256), np.float32)}, "has 8 rows, but the header implies 384"),
        ({"position_embd.weight": np.ones(4, np.float32)}, r"has position_embd\.weight, for which"),
        ({"output_norm.weight": None}, r"has no tensor model\.norm\.weight"),
    ],
)
def test_a_tensor_that_is_out_of_place_is_named(write, tensors, reason):
    with pytest.raises(ModelLoadError, match=reason):
        start(write(tensors=tensors))


def number(value, size=8):
    return value.to_bytes(size, "little")


@pytest.mark.parametrize(
    ("after", "replacement", "reason"),
    [
        (b"", b"PK", "that is no GGUF file"),
        (b"GGUF", number(1, 4), "GGUF version 1 is not supported"),
        (b"GGUF\3\0\0\0", number(2**60), "claims 1,152,921,504,606,846,976 tensors"),
        (b"ggml.tokens\x09\0\0\0\x08\0\0\0", number(2) + number(2**64 - 1), "claims .* bytes in one list"),
        (b"general.architecture", number(77, 4), "has the type 77"),
        (b"tokenizer.ggml.tokens\x09\0\0\0\x08\0\0\0", number(2**20), "damaged"),
        (b"blk.0.attn_q.weight", number(9, 4), "has 9 axes"),
        (b"blk.0.attn_q.weight\2\0\0\0", number(100), "does not fill whole blocks of Q4_K"),
        (b"blk.0.attn_q.weight\2\0\0\0", number(2**40), "cut off or damaged: it has .* but 'blk.0.attn_q.weight' ends"),
        (b"blk.0.attn_q.weight\2\0\0\0" + 2 * number(256), number(99, 4), "has the type 99"),
        (number(19) + b"blk.0.attn_", b"v", "two tensors have the same name"),
    ],
)
def test_a_header_that_the_file_cannot_hold_is_refused(write, after, replacement, reason):
    data = bytearray((path := write()).read_bytes())
    place = data.index(after) + len(after)
    data[place : place + len(replacement)] = replacement
    path.write_bytes(data)
    with pytest.raises(ModelLoadError, match=f"{path}: .*{reason}"):
        start(path)


@pytest.mark.parametrize(("kept", "reason"), [(0, "is empty"), (1000, "is cut off"), (-100, "is cut off")])
def test_a_cut_off_file_is_named(write, kept, reason):
    path = write()
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelLoadError, match=f"{path}: the file {reason}"):
        start(path)


@pytest.mark.parametrize("family", ["qwen3moe", "llama"])
def test_a_damaged_header_loads_or_is_refused_and_nothing_else(write, family):
    path, generator = write(family), random.Random(0)
    reader = gguf.GGUFReader(path)
    # Most of the header is the vocabulary, so each field is as likely to be hit as any other.
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    places = [(field.offset, sum(part.nbytes for part in field.parts)) for field in fields]
    header, loaded = path.read_bytes()[: reader.data_offset], 0
    for _ in range(250):
        damaged = bytearray(header)
        for start_of_field, size in generator.sample(places, generator.choice([1, 1, 3])):
            place = start_of_field + size - 1 - generator.randrange(min(size, generator.choice([8, 32, size])))
            damaged[place] = generator.choice([0, 1, 255, damaged[place] ^ 1 << generator.randrange(8)])
        with path.open("r+b") as file:
            file.write(damaged)
        with suppress(ModelLoadError):
            start(path)
            loaded += 1
    assert 0 < loaded < 125


def test_a_list_of_strings_in_a_header_can_be_indexed(tiny_gguf):
    assert read_header(tiny_gguf).metadata["tokenizer.ggml.tokens"][2] == "<|im_end|>"
