"""Tiny random models that can see, pictures for them, and what transformers makes of both."""

import base64
import io
import json
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2VLImageProcessorPil

from support.checkpoints import END_OF_TEXT, HYBRID, IM_END, TINY, TOKENS, make_tokenizer
from support.encoders import unsettle

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VISION_START, IMAGE_PAD, VISION_END = range(TOKENS, TOKENS + 3)
PATCH, SIDE = 4, 8  # In pixels, the sides of a patch and of a token.
TOWER = {
    "depth": 3,
    "hidden_size": 64,
    "intermediate_size": 72,
    "num_heads": 4,
    "out_hidden_size": TINY["hidden_size"],
    "patch_size": PATCH,
    "num_position_embeddings": 36,
    "initializer_range": 0.15,
}
PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 4 * SIDE**2, "longest_edge": 4096 * SIDE**2},
    "patch_size": PATCH,
    "merge_size": 2,
    "temporal_patch_size": 2,
    "image_mean": [0.5, 0.4, 0.6],
    "image_std": [0.5, 0.3, 0.4],
}
# Like Qwen3.5's, it takes a list of parts in any turn but the system's.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}"
    "{{ raise_exception('System message cannot contain images.') if m.role == 'system' }}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_seeing_hybrid(folder, text=HYBRID, tower=None, dtype=torch.bfloat16):
    """Qwen3.5 in the published layout."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        text["model_type"].removesuffix("_text"),
        text_config=TINY | text | {"max_position_embeddings": 8192},
        vision_config=TOWER | (tower or {}),
        image_token_id=IMAGE_PAD,
        vision_start_token_id=VISION_START,
        vision_end_token_id=VISION_END,
    )
    model = AutoModelForImageTextToText.from_config(config, dtype=dtype)
    unsettle(model)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # Fresh heads forget within a token, which would hide a lost state.
                weight.uniform_(-7, -3)
    model.save_pretrained(folder)
    generation = {"eos_token_id": [IM_END, END_OF_TEXT], "temperature": 1.0}
    Path(folder, "generation_config.json").write_text(json.dumps(generation))
    Path(folder, "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return Path(folder)


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image, kind="PNG", **options):
    return f"data:image/{kind.lower()};base64,{base64.b64encode(saved(image, kind, **options)).decode()}"


def image_part(image, **fields):
    return {"type": "image_url", "image_url": {"url": data_url(image), **fields}}


@lru_cache(maxsize=1)
def reference_seeing_model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


@torch.inference_mode()
def reference_image_logits(folder, tokens, pictures, prompt_length=None):
    """Qwen3.5's logits for ids in which each picture already has its placeholders. An answer's ids are never those."""
    inputs = Qwen2VLImageProcessorPil.from_pretrained(folder)(pictures, return_tensors="pt")
    ids = torch.tensor([tokens])
    is_image = ids == IMAGE_PAD
    assert not is_image[0, prompt_length or len(tokens) :].any()
    return reference_seeing_model(folder)(ids, mm_token_type_ids=is_image.int(), **inputs).logits[0]
