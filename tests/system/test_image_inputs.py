"""Images through the real processes, against transformers."""

import psutil
import pytest
import torch

from support.vision import IMAGE_PAD, image_part, picture, reference_image_logits
from vsgl import SamplingParams


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "what is this?"}]}]


def test_an_image_gives_transformers_logprobs(seeing, tiny_seeing):
    image = picture(77, 50)
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    result = seeing.client.chat(asking(image_part(image)), params)
    prompt, answer = result.prompt_token_ids, result.outputs[0]
    assert prompt.count(IMAGE_PAD) == 10 * 6
    tokens = prompt + answer.token_ids
    logprobs = reference_image_logits(tiny_seeing, tokens, [image], len(prompt)).log_softmax(-1)
    expected = logprobs[torch.arange(len(tokens) - 1), tokens[1:]].tolist()
    given = [entry.logprob for entry in result.prompt_logprobs[1:] + answer.logprobs]
    assert given == pytest.approx(expected, abs=1e-3)
    assert seeing.client.tokenize(asking(image_part(image))) == prompt
    assert not any("libtorch" in mapped.path for mapped in psutil.Process(seeing.child("tokenizer")).memory_maps())
