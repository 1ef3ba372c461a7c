"""Heads for multi-token prediction: adding one to a checkpoint, and computing it with transformers' own layers."""

import torch
from safetensors.torch import load_file

from support.checkpoints import ROWS, copy_checkpoint, edit_tensors
from support.oracle import reference_model

FULL = "model.layers.1."  # The tiny hybrid's layer with attention.
NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
FIRST_COUNTED, A, B = 3, 17, 16


def with_random_head(source, folder):
    torch.manual_seed(1)
    saved = load_file(source / "model.safetensors")
    hidden = len(saved["model.norm.weight"])
    head = {
        name.replace(FULL, "mtp.layers.0."): weight.flatten()[torch.randperm(weight.numel())].view_as(weight)
        for name, weight in saved.items()
        if name.startswith(FULL)
    }
    head |= {f"mtp.{name}.weight": torch.empty(hidden).uniform_(-0.3, 0.3) for name in NORMS}
    return edit_tensors(copy_checkpoint(source, folder), head | {"mtp.fc.weight": torch.randn(hidden, 2 * hidden) / 12})


def counted(number):
    """The counting model's tokens follow each other in this order. No two repeat within 272."""
    return FIRST_COUNTED + number % A * B + number % B


def write_counting_model(source, folder):
    """A model that counts, and a head that is right only if it gets both of its inputs from the right positions.

    A token is two digits, each of which goes up by one. The head takes one from the next token's embedding, and works
    the other out from the hidden state. The layers add only a little.
    """
    saved = load_file(with_random_head(source, folder) / "model.safetensors")
    hidden = len(saved["model.norm.weight"])
    changes = {
        name: weight / 500
        for name, weight in saved.items()
        if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight"))
    }
    changes |= {name: torch.zeros(hidden) for name in ["model.norm.weight", *(f"mtp.{one}.weight" for one in NORMS)]}
    embedding, head, fc = torch.zeros(ROWS, hidden), torch.zeros(ROWS, hidden), torch.zeros(hidden, 2 * hidden)
    embedding[:, -1] = 0.01
    for number in range(A * B):
        embedding[counted(number), [number % A, A + number % B]] = 1
        head[counted(number + 1), [number % A, A + number % B]] = 3
        fc[number % A, number % A] = fc[A + (number + 1) % B, hidden + A + number % B] = 1
    changes |= {"model.embed_tokens.weight": embedding, "lm_head.weight": head, "mtp.fc.weight": fc}
    return edit_tensors(folder, changes)


@torch.inference_mode()
def reference_draft_logits(folder, tokens, drafts):
    """The head's logits for each of these drafts after `tokens`, given those before it. Nothing is cached."""
    model = reference_model(folder)
    decoder = model.model
    saved = {name: weight.float() for name, weight in load_file(folder / "model.safetensors").items()}
    layer = type(decoder.layers[1])(model.config, 1).eval()
    own = {name.removeprefix("mtp.layers.0."): weight for name, weight in saved.items() if "mtp.layers" in name}
    if "mlp.gate.weight" in own:  # transformers holds the experts fused.
        experts = [f"mlp.experts.{expert}" for expert in range(model.config.num_experts)]
        pairs = [torch.cat([own.pop(f"{one}.{part}_proj.weight") for part in ("gate", "up")]) for one in experts]
        own["mlp.experts.gate_up_proj"] = torch.stack(pairs)
        own["mlp.experts.down_proj"] = torch.stack([own.pop(f"{one}.down_proj.weight") for one in experts])
    layer.load_state_dict(own)

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + saved[f"mtp.{name}.weight"], model.config.rms_norm_eps)

    hidden = decoder(torch.tensor([tokens[:-1]])).last_hidden_state
    logits = []
    for depth in range(len(drafts)):
        embeddings = decoder.embed_tokens(torch.tensor([tokens[1:] + drafts[:depth]]))
        x = torch.cat([norm(embeddings, NORMS[0]), norm(hidden, NORMS[1])], dim=-1) @ saved["mtp.fc.weight"].T
        length = x.shape[1]
        rotation = decoder.rotary_emb(x, torch.arange(length).view(1, 1, -1))
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        output = norm(layer(x, position_embeddings=rotation, attention_mask=mask), "norm")[:, -1:]
        hidden = torch.cat([hidden, output], dim=1)
        logits.append(model.lm_head(output)[0, 0])
    return torch.stack(logits)
