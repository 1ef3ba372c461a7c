"""What transformers says, and comparing with it."""

import random
from functools import lru_cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.checkpoints import TOKENS
from support.gguf_files import as_transformers_reads_it

TOLERANCE = 1e-3


@lru_cache(maxsize=2)
def reference_model(folder):
    if str(folder).endswith(".gguf"):
        return as_transformers_reads_it(folder).eval()
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@torch.inference_mode()
def reference_logits(folder, tokens):
    return reference_model(folder)(torch.tensor([tokens])).logits[0]


@torch.inference_mode()
def reference_embedding(folder, tokens, dimensions=None):
    state = reference_model(folder).model(torch.tensor([tokens])).last_hidden_state[0, -1]
    return torch.nn.functional.normalize(state[:dimensions], dim=0).tolist()


def reference_score(folder, tokens, yes, no):
    return reference_logits(folder, tokens)[-1, [no, yes]].softmax(0)[1].item()


def random_tokens(count, seed):
    generator = random.Random(seed)
    return [generator.randrange(3, TOKENS) for _ in range(count)]


def assert_matches_transformers(folder, output, tolerance=TOLERANCE):
    """Every logprob in a `RequestOutput`, the listed alternatives too."""
    prompt = output.prompt_token_ids
    for choice in output.outputs:
        expected = reference_logits(folder, prompt + choice.token_ids).log_softmax(-1)
        assert [entry.token_id for entry in choice.logprobs] == choice.token_ids
        checked = list(enumerate(choice.logprobs, start=len(prompt) - 1))
        if output.prompt_logprobs is not None:
            assert [entry.token_id for entry in output.prompt_logprobs] == prompt
            checked += enumerate(output.prompt_logprobs[1:])
        for position, entry in checked:
            listed = [entry, *entry.top]
            row = expected[position]
            assert [e.logprob for e in listed] == pytest.approx([row[e.token_id].item() for e in listed], abs=tolerance)
            best = row.topk(len(entry.top)).values.tolist()
            assert [e.logprob for e in entry.top] == pytest.approx(best, abs=tolerance)
