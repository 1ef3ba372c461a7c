"""Images through the real processes, against transformers."""

import psutil
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

from support.checkpoints import real_model
from support.servers import Launched
from support.vision import IMAGE_PAD, SMOLVLM, image_part, picture, reference_image_logits
from vsgl import SamplingParams

SHAPES = [
    ("ellipse", "red"),
    ("rectangle", "blue"),
    ("ellipse", "green"),
    ("rectangle", "orange"),
    ("ellipse", "black"),
]
WORDS = ["HELLO", "STOP", "Paris", "42", "OPEN"]


def asking(*parts, question="what is this?"):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


def drawings():
    """Ten pictures of several sizes, each with a question and the word that a right answer has."""
    for number, (shape, colour) in enumerate(SHAPES):
        image = Image.new("RGB", (300 + 57 * number, 400 - 31 * number), "white")
        getattr(ImageDraw.Draw(image), shape)((60, 50, 250, 240), fill=colour)
        yield image, "What color is the shape? Answer briefly.", colour
    for number, word in enumerate(WORDS):
        image = Image.new("RGB", (500 + 41 * number, 230), "white")
        ImageDraw.Draw(image).text((40, 40), word, "black", ImageFont.load_default(120))
        yield image, "What does the text say? Answer briefly.", word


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


def test_a_bad_image_is_a_400_and_no_url_is_fetched_by_default(seeing):
    for url, reason in [
        ("data:image/png;base64,AAAA", "not a JPEG"),
        ("http://127.0.0.1/a", "--allowed-media-domains"),
    ]:
        chat = {"messages": asking({"type": "image_url", "image_url": url})}
        status, body = seeing.call("POST", "/v1/chat/completions", chat)
        assert status == 400 and "messages[0].content[0]" in body["error"]["message"]
        assert reason in body["error"]["message"]


@pytest.mark.slow
def test_smolvlm_gives_transformers_greedy_answers():
    folder = real_model(SMOLVLM)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, image_seq_len=64)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    params = SamplingParams(temperature=0, max_tokens=6)
    right = 0
    with Launched(folder, "--dtype", "float32") as server:
        client = server.ready().client
        for number, (image, question, word) in enumerate(drawings()):
            detail, edge = ("auto", 1024) if number == 9 else ("low", 512)  # The last has two tiles and the whole.
            chat = asking({"type": "image"}, question=question)
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            inputs = processor(text=text, images=[image], size={"longest_edge": edge}, return_tensors="pt")
            expected = model.generate(**inputs, do_sample=False, max_new_tokens=params.max_tokens)[0].tolist()
            result = client.chat(asking(image_part(image, detail=detail), question=question), params)
            assert result.prompt_token_ids + result.outputs[0].token_ids == expected
            right += word.lower() in result.outputs[0].text.lower()
        assert client.chat([{"role": "user", "content": "Hi!"}], params).prompt.startswith("<|im_start|>User: Hi!")
    assert right >= 8
