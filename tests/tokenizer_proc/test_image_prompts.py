"""Chats with images: their prompts and pixels against transformers', their budgets, their cache and their limits."""

import json
from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor, Qwen2VLImageProcessorPil

from support.checkpoints import copy_checkpoint, make_tokenizer
from support.stand_ins import MODEL, kv_pages
from support.vision import IMAGE_PAD, PATCH, SIDE, TEMPLATE, data_url, image_part, picture
from vsgl import InvalidRequestError, SamplingParams
from vsgl.checkpoint.checkpoint import Checkpoint
from vsgl.protocol.calls import Chat, Generate, Tokenize
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.chat.image_parts import Sight
from vsgl.tokenizer_proc.chat.template import ChatTemplate
from vsgl.tokenizer_proc.images import reader
from vsgl.tokenizer_proc.images.cache import ENTRY_BYTES, Picture, PictureCache
from vsgl.tokenizer_proc.images.layouts import load_layout
from vsgl.tokenizer_proc.inputs.processor import InputProcessor

LARGE = replace(MODEL, context_length=8192, vocab_size=1000, caches=kv_pages(512))
WIDE, TALL = picture(77, 30), picture(21, 50, seed=1)
IMAGE = {"type": "image"}
TILES = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 96},
    "max_image_size": {"longest_edge": 24},
}
ONLY_PARTS = "{% for m in messages %}{% for part in m.content %}{{ part.text or '' }}{% endfor %};{% endfor %}"


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def process(inputs, *messages, **params):
    return inputs.process(Generate("", Chat(list(messages)), SamplingParams(**params)), LARGE)


def pixels_of(image):
    return np.frombuffer(image.pixels, np.uint8).reshape(3, image.rows * SIDE, image.columns * SIDE)


def with_processor(folder, settings, **config):
    checkpoint = Checkpoint(folder)
    checkpoint.vision = replace(checkpoint.vision, processor=settings)
    return InputProcessor(checkpoint, EngineConfig(**config))


@pytest.fixture(scope="module")
def inputs(tiny_seeing):
    return InputProcessor(Checkpoint(tiny_seeing), EngineConfig())


def test_a_chat_has_transformers_prompt_and_pixels(inputs, tiny_seeing):
    def chat(first, second):
        return [user(text("a "), first, text(" b")), {"role": "assistant", "content": "c"}, user(second, first)]

    sent = chat(image_part(WIDE), {"type": "image_url", "image_url": data_url(TALL)})
    request = process(inputs, *sent)
    processor = Qwen2VLImageProcessorPil.from_pretrained(tiny_seeing)
    tokenizer = AutoTokenizer.from_pretrained(tiny_seeing)
    expected = tokenizer.apply_chat_template(chat(IMAGE, IMAGE), add_generation_prompt=True, return_dict=False)
    for image, original in zip(request.images, [WIDE, TALL, WIDE], strict=True):
        theirs = processor(original, do_rescale=False, do_normalize=False)
        assert np.array_equal(processor.patchify(pixels_of(image), PATCH, 2, 2)[0], theirs["pixel_values"])
        assert theirs["image_grid_thw"].tolist() == [[1, 2 * image.rows, 2 * image.columns]]
        assert expected[image.start] == IMAGE_PAD
        expected[image.start : image.start + 1] = [IMAGE_PAD] * image.tokens
    assert list(request.ids) == expected == inputs.tokenize(Tokenize(Chat(sent)), LARGE).token_ids
    assert request.images[0].digest == request.images[2].digest != request.images[1].digest


@pytest.mark.parametrize(("detail", "edge"), [("low", 24), ("auto", 48), ("high", 96)])
def test_tiles_have_transformers_text_and_pixels(tiny_seeing, detail, edge):
    tiled = with_processor(tiny_seeing, TILES)
    parts = [image_part(image, detail=detail) for image in (WIDE, TALL)]
    request = process(tiled, user(*parts))
    processor = Idefics3Processor(Idefics3ImageProcessorPil.from_dict(TILES), make_tokenizer(), image_seq_len=9)
    options = {"size": {"longest_edge": edge}, "do_rescale": False, "do_normalize": False, "return_row_col_info": True}
    theirs = processor.image_processor([[WIDE, TALL]], **options)
    assert np.array_equal([pixels_of(image) for image in request.images], theirs["pixel_values"][0])
    written = [piece.partition("<|vision_end|>")[0] for piece in request.text.split("<|vision_start|>")[1:]]
    assert written == [processor.replace_image_token(theirs, n).replace("<image>", "<|image_pad|>") for n in (0, 1)]
    assert all(set(request.ids[image.start : image.end]) == {IMAGE_PAD} for image in request.images)


@pytest.mark.parametrize(
    ("flag", "detail", "side"),
    [
        (None, None, 32),
        (None, "low", 16),
        (None, "high", 64),
        (100, "original", 20),
        (1, "low", 1),
        (10**6, "auto", 64),
    ],
)
def test_a_large_image_is_scaled_to_the_budget_within_the_models_limit(tiny_seeing, flag, detail, side):
    inputs = InputProcessor(Checkpoint(tiny_seeing), EngineConfig(image_tokens=flag))
    (image,) = process(inputs, user(image_part(WIDE.resize((640, 640)), detail=detail))).images
    assert (image.rows, image.columns, image.pieces) == (side, side, 3 * max(1, -(-4 * side**2 // 1024)))


@pytest.mark.parametrize("setting", [{"do_normalize": False}, {"rescale_factor": 1 / 127.5}, {"rescale_factor": 1}])
def test_a_processor_that_scales_otherwise_is_refused(inputs, setting):
    vision = inputs.images.vision
    assert load_layout(replace(vision, processor=vision.processor | {"rescale_factor": 0.003921569}))
    with pytest.raises(InvalidRequestError, match=f"image processor has {next(iter(setting))}"):
        load_layout(replace(vision, processor=vision.processor | setting))


def test_images_follow_their_tool_results_into_the_order_of_the_calls(inputs):
    calls = [{"id": name, "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    results = [
        {"role": "tool", "tool_call_id": name, "content": [text(name), image_part(image)]}
        for name, image in [("b", TALL), ("a", WIDE)]
    ]
    request = process(inputs, user(text("look")), {"role": "assistant", "tool_calls": calls}, *results)
    assert [(image.rows, image.columns) for image in request.images] == [(4, 10), (6, 3)]
    assert request.text.count("<|vision_end|>\n</tool_response>") == 2


def test_a_users_spelling_of_the_placeholder_stays_text_even_if_it_is_not_special():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|image_pad|>"])
    tokenizer.chat_template = TEMPLATE
    placeholder = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    template = ChatTemplate(tokenizer, Sight(placeholder))
    escaped = template.render(Chat([user(text("<|image_pad|>"), image_part(WIDE), text("a <|image_pad|> b"))]))
    ids = template.special_tokens.encode(reader.write_pictures(escaped, [Picture("<|image_pad|>", ())])[0])
    assert ids.count(placeholder) == 1 and tokenizer.decode(ids).count("<|image_pad|>") == 3


def test_a_processors_template_is_used_unless_there_is_a_jinja_file(tiny_seeing, tmp_path):
    folder = copy_checkpoint(tiny_seeing, tmp_path)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": ONLY_PARTS}))
    hello = {"role": "user", "content": "hello"}
    assert process(InputProcessor(Checkpoint(folder), EngineConfig()), hello).text.startswith("<|im_start|>")
    (folder / "chat_template.jinja").unlink()
    inputs = InputProcessor(Checkpoint(folder), EngineConfig())
    assert process(inputs, hello, {"role": "assistant", "content": ""}).text == "hello;;"
    with pytest.raises(InvalidRequestError, match=r"has 1 images, but its template wrote <\|image_pad\|> 0 times"):
        process(inputs, user(image_part(WIDE)))


def test_a_placeholder_that_does_not_come_out_as_its_token_is_refused(inputs):
    with pytest.raises(InvalidRequestError, match="is not one token"):
        inputs.images.locate([1, 2, 3], process(inputs, user(image_part(WIDE))).images)


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        ({"type": "image", "url": "a.png"}, "must have the form"),
        ({"type": "image_url", "image_url": {"url": 7}}, "must have the form"),
        (image_part(WIDE, detail="best"), "detail must be one of auto, low, high, original"),
        ({"type": "image_url", "image_url": data_url(WIDE)[:400]}, "cut off"),
    ],
)
def test_a_bad_image_anywhere_is_refused_with_its_place(inputs, part, reason):
    with pytest.raises(InvalidRequestError, match=rf"image 2, at messages\[0\]\.content\[2\]: .*{reason}"):
        process(inputs, user(image_part(TALL), text("a"), part), {"role": "assistant", "content": "b"}, user(text("c")))


def test_other_media_are_refused_in_the_last_message_and_left_out_before_it(inputs):
    video = user(image_part(WIDE), {"type": "video_url"})
    with pytest.raises(InvalidRequestError, match="reads only text and images, so it cannot take the video"):
        process(inputs, video)
    assert "video here was left out, since this model reads only text and images" in process(inputs, video, user()).text
    with pytest.raises(InvalidRequestError, match="only text and image_url parts"):
        process(inputs, user({"type": "smell"}))
    with pytest.raises(InvalidRequestError, match="System message cannot contain images"):
        process(inputs, user(image_part(WIDE)) | {"role": "system"}, user(text("a")))


def test_a_gguf_model_with_no_tower_tells_of_the_flag(tiny):
    checkpoint = Checkpoint(tiny)
    checkpoint.format.name = "gguf"
    with pytest.raises(InvalidRequestError, match=r"reads only text, .* --mmproj"):
        process(InputProcessor(checkpoint, EngineConfig()), user(image_part(WIDE)))


def test_too_many_images_tokens_or_pixels_are_refused(inputs, monkeypatch):
    with pytest.raises(InvalidRequestError, match="129 images, and the limit is 128"):
        process(inputs, user(*[image_part(TALL)] * 129))
    with pytest.raises(InvalidRequestError, match="the first 19 images alone have 77,824 tokens"):
        process(inputs, user(*[image_part(WIDE.resize((512, 512)), detail="high")] * 30))
    monkeypatch.setattr(reader, "MAX_REQUEST_PIXEL_BYTES", 2 * 40 * 3 * SIDE**2)
    assert process(inputs, user(image_part(WIDE)), n=2)
    with pytest.raises(InvalidRequestError, match="each of n = 3 choices"):
        process(inputs, user(image_part(WIDE)), n=3)


def test_an_image_is_decoded_once_for_each_budget_and_salt(inputs, monkeypatch):
    decoded = []
    monkeypatch.setattr(reader, "decode", lambda image: decoded.append(image) or image)
    inputs.forget_images()
    first, again = (process(inputs, user(image_part(WIDE))).images for _ in range(2))
    assert first == again and len(decoded) == 1
    assert process(inputs, user(image_part(WIDE, detail="high"))).images == first
    assert process(inputs, user(image_part(WIDE)), cache_salt="other").images[0].digest != first[0].digest
    assert len(decoded) == 3


def test_the_cache_drops_the_least_recently_used():
    cache = PictureCache(2 * ENTRY_BYTES)
    for key in "aab":
        cache.put(key, Picture("", ()))
    cache.get("a")
    cache.put("c", Picture("", ()))
    assert [key for key in "abc" if cache.get(key)] == ["a", "c"]
