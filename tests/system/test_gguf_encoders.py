"""Encoders from GGUF files through a server, against sentence-transformers on the folders that they came from."""

import numpy as np
import pytest

from support.encoders import cross_encoder, sentence_transformer, write_encoder
from support.gguf_encoders import write_encoder_gguf
from support.servers import Launched

pytestmark = pytest.mark.slow

TEXTS = ["Hello, W\u00f6rld!", "the quick brown fox is jumping " * 9, "grass \u4f60 is green"]


def test_an_embedder_gives_sentence_transformers_vectors(tiny_bert, tmp_path):
    with Launched(write_encoder_gguf(tiny_bert, tmp_path / "a.gguf"), "--dtype", "float32") as server:
        answer = server.ready().openai().embeddings.create(model="a", input=TEXTS)
    vectors = [one.embedding for one in answer.data]
    np.testing.assert_allclose(vectors, sentence_transformer(tiny_bert).encode(TEXTS), atol=1e-4)


def test_a_reranker_gives_the_cross_encoders_scores(tmp_path):
    folder = write_encoder(tmp_path / "folder", "xlm-roberta", labels=1)
    with Launched(write_encoder_gguf(folder, tmp_path / "a.gguf"), "--dtype", "float32") as server:
        status, answer = server.ready().call("POST", "/v1/rerank", {"query": "the sky", "documents": TEXTS})
    assert status == 200, answer
    scores = [one["relevance_score"] for one in sorted(answer["results"], key=lambda one: one["index"])]
    np.testing.assert_allclose(scores, cross_encoder(folder).predict([("the sky", text) for text in TEXTS]), atol=1e-4)
