"""Tiny random-weight checkpoints, written by transformers so that their layout is the real one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from vsgl import ModelLoadError
from vsgl.checkpoint.hub import fetch
from vsgl.kernels.quantize import quantize
from vsgl.kernels.quantized_weight import widen

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN = "Qwen/Qwen3-0.6B"
QWEN_TOKENIZER = Path(__file__).parents[3] / "shared/data/qwen3-tokenizer"

END_OF_TEXT, IM_START, IM_END = 0, 1, 2
TOKENS, ROWS, CONTEXT = 300, 333, 1024  # Like Qwen3, the model has more rows than the tokenizer has tokens.
CORPUS = ["hello world, the quick brown fox jumps over the lazy dog", "hello world the fox"] * 10
TEMPLATE = (
    "{% for m in messages %}{% if m.role != 'developer' and m.content is string %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)
TINY = {
    "model_type": "qwen3",
    "vocab_size": ROWS,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": CONTEXT,
    "tie_word_embeddings": False,
    "initializer_range": 0.15,  # Wide enough that attention changes the arg-max.
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": IM_END,
}
MOE = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 3,
    "mlp_only_layers": [1],
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "norm_topk_prob": True,
}
HYBRID = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,  # With only as many as the key heads, a wrong order of heads would not show.
    "linear_key_head_dim": 48,
    "linear_value_head_dim": 32,
    "initializer_range": 0.08,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
HYBRID_MOE = HYBRID | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
NEXT = HYBRID_MOE | {
    "model_type": "qwen3_next",
    "norm_topk_prob": False,
    "mlp_only_layers": [2],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}


# Laid out as Qwen3's is: tools in a system turn, thoughts kept only since the last question, calls between tags.
AGENT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{{ opening }}"
)
THINK, END_THINK, CALL, END_CALL = range(TOKENS, TOKENS + 4)
# As in Qwen's tokenizer, these are not marked as special.
INFILL_TOKENS = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
YES, NO = TOKENS, TOKENS + 1  # In an embedder's tokenizer.


def make_agent_tokenizer():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", *INFILL_TOKENS])
    tokenizer.chat_template = AGENT_TEMPLATE
    return tokenizer


def make_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*CORPUS, "extra words until every merge is spent"], trainer)
    assert backend.get_vocab_size() == TOKENS
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=TEMPLATE)


def write_checkpoint(folder, dtype=torch.bfloat16, save=None, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY | changes), dtype=dtype)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:  # They start at one, which would hide a loader that drops them.
                weight.uniform_(0.7, 1.3)
            elif name.endswith("bias"):
                weight.uniform_(-1, 1)
            elif name.endswith("A_log"):  # Fresh heads forget within a token, which would hide a lost state.
                weight.uniform_(-7, -3)
    model.generation_config.eos_token_id = [IM_END, END_OF_TEXT]
    model.save_pretrained(folder, **save or {})
    edit_json(Path(folder) / "generation_config.json", temperature=1.0)  # Without this, the family's would apply.
    make_tokenizer().save_pretrained(folder)
    return Path(folder)


def publish_hybrid(source, folder):
    """A text-only hybrid in the published layout: beside a vision tower and an MTP head, with its config nested."""
    folder = copy_checkpoint(source, folder)
    text = json.loads((folder / "config.json").read_text())
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}
    config = AutoConfig.for_model(
        text["model_type"].removesuffix("_text"),
        text_config=text | {"mtp_num_hidden_layers": 1, "eos_token_id": END_OF_TEXT},
        vision_config=vision,
        tie_word_embeddings=text["tie_word_embeddings"],
    )
    whole = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    decoder = AutoModelForCausalLM.from_pretrained(source)
    whole.model.language_model, whole.lm_head = decoder.model, decoder.lm_head
    tensors = {name: tensor.clone() for name, tensor in whole.state_dict().items()}
    save_file(tensors | {"mtp.fc.weight": torch.zeros(96, 192)}, folder / "model.safetensors", {"format": "pt"})
    config.save_pretrained(folder)
    (folder / "generation_config.json").unlink()  # As published, only the tokenizer's files name the end of a turn.
    return folder


def write_pooler(folder, **changes):
    """A whole model that declares no task. Its tokenizer appends a token other than its EOS, as Qwen3-Embedding's does.

    Like Qwen3's, that tokenizer has a token each for "yes" and "no".
    """
    write_checkpoint(folder, **changes)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    appending = processors.TemplateProcessing(single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.backend_tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), appending])
    tokenizer.save_pretrained(folder)
    edit_json(Path(folder) / "tokenizer_config.json", add_bos_token=False, tokenizer_class="Qwen2Tokenizer")
    return Path(folder)


def write_embedder(folder, **changes):
    """In Qwen3-Embedding's layout: the decoder alone, and sentence-transformers' files."""
    path = write_pooler(folder, **changes) / "model.safetensors"
    tensors = {name.removeprefix("model."): one.clone() for name, one in load_file(path).items() if "head" not in name}
    save_file(tensors, path, {"format": "pt"})
    pooling = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True, "include_prompt": True}
    return write_modules(folder, Pooling=pooling, Normalize=None)


def write_reranker(folder, **changes):
    """In Qwen3-Reranker's layout: a whole model, and sentence-transformers' files."""
    return write_modules(write_pooler(folder, **changes), LogitScore={"true_token_id": YES, "false_token_id": NO})


def write_modules(folder, **configs):
    """List the modules that follow the decoder, and give a folder to each that has a config."""
    modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, config) in enumerate(configs.items(), 1):
        kind = f"sentence_transformers.models.{name}"
        modules.append({"idx": index, "name": str(index), "path": f"{index}_{name}", "type": kind})
        if config is not None:
            Path(folder, f"{index}_{name}").mkdir(exist_ok=True)
            Path(folder, f"{index}_{name}/config.json").write_text(json.dumps(config))
    Path(folder, "modules.json").write_text(json.dumps(modules))
    return Path(folder)


def copy_checkpoint(source, folder):
    return Path(shutil.copytree(source, folder, dirs_exist_ok=True))


def rounded_checkpoint(source, folder, bits):
    """An fp32 copy that holds what quantising leaves: every matrix but the router is rounded."""

    def rounded(name, weight):
        if weight.dim() == 1 or name.endswith(("gate.weight", "conv1d.weight", "proj_a.weight", "proj_b.weight")):
            return weight.float()
        own_bits = (
            max(bits, 5) if any(part in name for part in (".v_proj", "down_proj", "out_proj", "lm_head")) else bits
        )
        return widen(quantize(tuple(weight.shape), weight.__getitem__, own_bits))

    path = copy_checkpoint(source, folder) / "model.safetensors"
    tensors = {name: rounded(name, weight) for name, weight in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    return folder


def edit_json(path, **changes):
    """Set keys, or with None remove them."""
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))


def edit_tensors(folder, changes):
    """Set tensors, or with None remove them. The new file takes the old one's name, and the old one is not written."""
    path = folder / "model.safetensors"
    merged = load_file(path) | changes
    tensors = {name: tensor.clone() for name, tensor in merged.items() if tensor is not None}
    save_file(tensors, path.with_suffix(".new"), {"format": "pt"})
    path.with_suffix(".new").replace(path)
    return folder


def real_model(name):
    try:
        return fetch(name)
    except ModelLoadError as error:
        pytest.skip(str(error).splitlines()[0])
