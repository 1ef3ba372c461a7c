"""Tiny diffusion checkpoints, and a naive sampler over transformers' Llama and Qwen3 under an explicit mask."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import TINY, TOKENS, edit_json, make_tokenizer, write_checkpoint
from support.oracle import reference_model

MASK, END_OF_TURN = TOKENS, TOKENS + 1
LLADA_NAMES = {
    "embed_tokens": "wte",
    "norm": "ln_f",
    "lm_head": "ff_out",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm",
    "q_proj": "q_proj",
    "k_proj": "k_proj",
    "v_proj": "v_proj",
    "o_proj": "attn_out",
    "gate_proj": "ff_proj",
    "up_proj": "up_proj",
    "down_proj": "ff_out",
}


def write_diffusion(family, folder):
    """`folder / "stock"` gets the same weights as transformers knows them."""
    changes = {"model_type": "llama", "head_dim": 12} if family == "llada" else {}
    stock = write_checkpoint(folder / "stock", initializer_range=0.5, **changes)
    model = shutil.copytree(stock, folder / family)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|mdm_mask|>" if family == "llada" else "<|MASK|>", "<|eot_id|>"], special_tokens=True)
    tokenizer.save_pretrained(model)
    if family == "sdar":
        edit_json(model / "config.json", model_type="sdar")
        return model
    config = {
        "model_type": "llada",
        "d_model": 96,
        "n_layers": 2,
        "n_heads": 8,
        "n_kv_heads": 2,
        "mlp_hidden_size": 200,
    }
    config |= {"embedding_size": TINY["vocab_size"], "max_sequence_length": 1024, "mask_token_id": MASK}
    (model / "config.json").write_text(json.dumps(config))
    tensors = {_llada_name(name): tensor for name, tensor in load_file(stock / "model.safetensors").items()}
    save_file(tensors, model / "model.safetensors")
    return model


def _llada_name(name):
    *path, last, _ = name.split(".")
    if "layers" in path:
        return f"model.transformer.blocks.{path[2]}.{LLADA_NAMES[last]}.weight"
    return f"model.transformer.{LLADA_NAMES[last]}.weight"


@torch.inference_mode()
def denoise(model, prompt, max_tokens, block_length, steps_per_block=None, confidence_threshold=2, prefix_cache=False):
    """Greedy, with no KV kept but for `prefix_cache`. Gives the tokens and the number of passes."""
    stock, full, steps = reference_model(model.parent / "stock"), model.name == "llada", steps_per_block or block_length
    starts = range(len(prompt) - (0 if full else len(prompt) % block_length), len(prompt) + max_tokens, block_length)
    canvas, passes = prompt + [MASK] * (starts[-1] + block_length - len(prompt)), 0
    for start in starts:
        seen = len(canvas) if full else start + block_length
        blocks = torch.zeros(seen) if full else torch.arange(seen) // block_length
        mask = torch.where(blocks[None] <= blocks[:, None], 0.0, -torch.inf)[None, None]
        masked, cache = [at for at in range(start, start + block_length) if at >= len(prompt)], None
        for step in range(block_length):
            skip = start if cache else 0
            result = stock(torch.tensor([canvas[skip:seen]]), attention_mask=mask[:, :, skip:], cache=cache)
            if prefix_cache:
                cache = result.past_key_values
                cache.crop(start - seen)
            confidences, tokens = (
                result.logits[0].softmax(-1)[:, : TOKENS + 2].index_fill(1, torch.tensor(MASK), 0).max(-1)
            )
            masked.sort(key=lambda at: -confidences[at - skip])
            quota = block_length // steps + (step < block_length % steps)
            count = max(quota, sum(bool(confidences[at - skip] >= confidence_threshold) for at in masked))
            for at in masked[:count]:
                canvas[at] = int(tokens[at - skip])
            masked, passes = masked[count:], passes + 1
            if not masked:
                break
    return canvas[len(prompt) :][:max_tokens], passes
