"""Random LoRA adapters, made and run by PEFT."""

import torch
from transformers import AutoModelForCausalLM


def with_adapter(base, seed=0, **settings):
    """PEFT's model, in fp32. A fresh B is zeros, which would hide an adapter that does nothing."""
    from peft import LoraConfig, get_peft_model  # It takes seconds to import.

    torch.manual_seed(seed)
    config = LoraConfig(
        **{"r": 8, "lora_alpha": 12, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(0, 0.05)
    return model
