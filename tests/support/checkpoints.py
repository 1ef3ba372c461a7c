"""Tiny random-weight checkpoints, written by transformers so that their layout is the real one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from vsgl import ModelLoadError
from vsgl.kernels.cpu.quantize import quantize
from vsgl.kernels.quantized_weight import widen
from vsgl.runtime.hub import fetch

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


def make_agent_tokenizer():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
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
    model.generation_config.eos_token_id = [IM_END, END_OF_TEXT]
    model.save_pretrained(folder, **save or {})
    make_tokenizer().save_pretrained(folder)
    return Path(folder)


def copy_checkpoint(source, folder):
    return Path(shutil.copytree(source, folder, dirs_exist_ok=True))


def rounded_checkpoint(source, folder, bits):
    """An fp32 copy that holds what quantising leaves: every matrix but the router is rounded."""

    def rounded(name, weight):
        if weight.dim() == 1 or name.endswith("gate.weight"):
            return weight.float()
        own_bits = max(bits, 5) if any(part in name for part in ("v_proj", "down_proj", "lm_head")) else bits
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
