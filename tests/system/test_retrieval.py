"""Encoders through the real processes and each API, against sentence-transformers."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import ollama
import openai
import pytest

from support.checkpoints import SMOLLM, copy_checkpoint, real_model, write_modules
from support.encoders import E5, HIDDEN, MINILM, MS_MARCO, MULTILINGUAL, cross_encoder, sentence_transformer
from support.servers import VSGL, Launched, Served, wait_until
from vsgl import InvalidRequestError

EXAMPLE = Path(__file__).parents[2] / "examples/retrieval.py"
SHORT = ["Hello world", "a", "the quick brown fox is jumping, " * 9, "Grüße, 世界"]
LONG = "the sky is blue. " * 40 + "grass is green! " * 40
VARIED = [
    "The sky is blue.",
    "a",
    "  Leading blanks,\ttabs\nand new lines.  ",
    "Ça coûte 12,50 € à Zürich; ¿dónde está el niño? Cafe\u0301.",
    "東京は日本の首都です。北京是中国的首都。서울은 한국의 수도입니다.",
    "Москва — столица России. Η Αθήνα είναι η πρωτεύουσα. ΟΔΥΣΣΕΥΣ",  # noqa: RUF001
    "القاهرة عاصمة مصر. ירושלים. दिल्ली भारत की राजधानी है। กรุงเทพมหานคร",
    "I love it 😍🎉 👩‍👩‍👧 ½ ﬁ ™ x²",
    "def add(a, b):\n    return a + b  # <b>https://example.com/?q=1&r=[2]</b>",
    " ".join(f"Passage {number} tells how the river floods the valley in spring." for number in range(300)),
    "长江是亚洲最长的河流。" * 300,
]


@pytest.fixture(scope="module")
def shared_bert(tiny_bert, tmp_path_factory):
    """It has no Normalize module, and two ranks."""
    folder = copy_checkpoint(tiny_bert, tmp_path_factory.mktemp("bert"))
    write_modules(folder, Pooling={"word_embedding_dimension": HIDDEN, "pooling_mode": "mean"})
    with Launched(folder, "--dtype", "float32", "--tp", 2, "--chunked-prefill-size", 100) as server:
        server.reference = sentence_transformer(folder)
        yield server.ready()


@pytest.fixture
def bert(shared_bert):
    yield shared_bert
    stats = shared_bert.client.get_stats
    wait_until(lambda: (now := stats()).pages_free == now.pages_total)
    assert "Traceback" not in shared_bert.log


def vectors(server, **body):
    status, answer = server.call("POST", "/v1/embeddings", body)
    assert status == 200, answer
    return [one["embedding"] for one in answer["data"]]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_the_openai_package_gets_sentence_transformers_vectors_with_the_same_bits_as_alone(bert):
    together = [one.embedding for one in bert.openai().embeddings.create(model="any", input=SHORT).data]
    assert_close(together, bert.reference.encode(SHORT))
    assert together == [bert.client.embed(text) for text in SHORT]


@pytest.mark.parametrize("field", ["normalize", "normalized", "use_activation", "embd_normalize"])
def test_a_request_can_ask_for_a_length_of_1(bert, field):
    ours = vectors(bert, input=SHORT, **{field: 2 if field == "embd_normalize" else True})
    assert_close(ours, bert.reference.encode(SHORT, normalize_embeddings=True))


def test_a_long_input_is_refused_unless_the_request_asks_to_cut_it(bert):
    with pytest.raises(openai.BadRequestError, match=r"input 1: prompt has 362 tokens but the context holds 256"):
        bert.openai().embeddings.create(model="any", input=["a", LONG])
    with pytest.raises(InvalidRequestError, match="input 0: prompt has 362 tokens"):
        bert.client.embed(LONG)
    cut = bert.client.embed([LONG], truncate=True)
    assert_close(cut, bert.reference.encode([LONG]))
    for fields in ({"truncate": True}, {"truncation": True}, {"truncate_prompt_tokens": -1}):
        assert vectors(bert, input=LONG, **fields) == cut


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({}, "the sky is blue"),
        ({"truncation_side": "left"}, "grass is green!"),
        ({"truncation_direction": "Left"}, "grass is green!"),
    ],
)
def test_a_request_says_how_many_tokens_to_keep_and_which(bert, fields, kept):
    assert vectors(bert, input=LONG, truncate_prompt_tokens=6, **fields) == vectors(bert, input=kept)


def test_ollamas_embed_cuts_and_normalises_and_its_older_route_does_neither(bert):
    official = ollama.Client(f"http://127.0.0.1:{bert.port}")
    assert_close(official.embed("any", LONG).embeddings, bert.reference.encode([LONG], normalize_embeddings=True))
    assert_close(official.embeddings("any", SHORT[0]).embedding, bert.reference.encode(SHORT[0]))
    with pytest.raises(ollama.ResponseError, match="too long"):
        official.embeddings("any", LONG)


def test_an_encoder_tokenizes_but_does_not_generate(bert):
    assert bert.call("POST", "/tokenize", {"prompt": SHORT[0]})[1]["tokens"] == bert.reference.tokenizer.encode(
        SHORT[0]
    )
    for status, answer in [bert.complete(prompt="a"), bert.chat(messages=[{"role": "user", "content": "a"}])]:
        assert status == 400 and "cannot generate, since it is made for /v1/embeddings" in answer["error"]["message"]


def test_a_batch_of_embeddings_runs_and_resumes(bert, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [{"custom_id": text, "method": "POST", "url": "/v1/embeddings", "body": {"input": text}} for text in SHORT]
    source.write_text("\n".join(map(json.dumps, lines)))
    command = [VSGL, "batch", source, "-o", output, "--port", str(bert.port)]
    subprocess.run(command, check=True)
    output.write_text(output.read_text()[:-500])
    before = bert.client.get_stats().requests_processed
    subprocess.run(command, check=True)
    assert bert.client.get_stats().requests_processed == before + 1
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    found = [(row["custom_id"], row["response"]["body"]["data"][0]["embedding"]) for row in rows]
    assert sorted(found) == sorted(zip(SHORT, bert.client.embed(SHORT), strict=True))


def test_the_example_says_how_to_start_its_server(unused_port):
    result = subprocess.run([sys.executable, EXAMPLE, "--port", str(unused_port)], capture_output=True, text=True)
    assert result.returncode == 1 and f"vsgl serve {MINILM} {MS_MARCO} {SMOLLM}" in result.stderr


@pytest.fixture(scope="module")
def real():
    names = [MINILM, E5, MULTILINGUAL, MS_MARCO, SMOLLM]
    for name in names:
        real_model(name)
    with Served(names, "--dtype", "float32") as server:
        yield server.ready()


@pytest.mark.slow
@pytest.mark.parametrize("name", [MINILM, E5, MULTILINGUAL])
def test_real_weights_give_sentence_transformers_vectors(real, name):
    together = vectors(real, model=name, input=VARIED, truncate=True)
    assert together == [vectors(real, model=name, input=text, truncate=True)[0] for text in VARIED]
    expected = sentence_transformer(real_model(name)).encode(VARIED).astype(np.float64)
    cosines = (together * expected).sum(1) / np.linalg.norm(together, axis=1) / np.linalg.norm(expected, axis=1)
    print(f"{name}: least cosine {cosines.min():.12f}, greatest difference {abs(together - expected).max():.1e}")
    assert cosines.min() > 0.9999
    assert_close(together, expected)


@pytest.mark.slow
@pytest.mark.parametrize("query", ["What colour is the sky?", "When does the river flood? " * 60], ids=len)
def test_real_weights_give_cross_encoders_scores(real, query):
    def scores(documents):
        answer = real.call("POST", "/v2/rerank", {"model": MS_MARCO, "query": query, "documents": documents})[1]
        return [one["relevance_score"] for one in sorted(answer["results"], key=lambda one: one["index"])]

    together = scores(VARIED)
    assert together == [scores([text])[0] for text in VARIED]
    expected = cross_encoder(real_model(MS_MARCO)).predict([(query, text) for text in VARIED])
    print(f"{MS_MARCO}: greatest difference {abs(together - expected).max():.1e}")
    assert_close(together, expected)


@pytest.mark.slow
def test_the_example_answers_from_the_right_passage(real):
    printed = subprocess.check_output([sys.executable, EXAMPLE, "--port", str(real.port)], text=True)
    print(printed)
    ranking, _, answer = printed.partition("Saturdays?\n")
    assert ranking.splitlines()[0].endswith("On Saturdays the library closes at 4 pm.") and "4 pm" in answer
