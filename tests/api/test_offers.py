"""Which adapter a request's `model` and `lora` choose."""

import asyncio

import pytest

from support.stand_ins import MODEL
from vsgl import InvalidRequestError
from vsgl.api.fields.lora import read_lora
from vsgl.api.models import OneModel
from vsgl.protocol.errors import ModelNotFoundError
from vsgl.runtime.config import EngineConfig
from vsgl.tokenizer_proc.inputs.adapters import adapter_digest

ADAPTERS = {"sql": "/a", "Poet": "/b"}


def one_model(**settings):
    return OneModel(None, EngineConfig(model="/models/base", served_model_name="base", **settings))


def chosen(models, **fields):
    name = fields.get("model")
    return asyncio.run(models.find(name)).choosing(read_lora(fields), name).name


@pytest.mark.parametrize(
    ("fields", "plain", "with_default"),
    [
        ({}, "base", "Poet"),
        ({"model": "", "lora": []}, "base", "Poet"),
        ({"model": "base:latest"}, "base", "base"),
        ({"model": "/models/base"}, "base", "base"),
        ({"lora": ""}, "base", "base"),
        ({"lora": [{"id": 0, "scale": 0.0}]}, "base", "base"),
        ({"model": "poet:latest"}, "Poet", "Poet"),
        ({"model": "SQL", "lora": "sql"}, "sql", "sql"),
        ({"model": "base", "lora": "sql"}, "sql", "sql"),
        ({"options": {"lora": "sql"}}, "sql", "sql"),
    ],
)
def test_a_request_gets_what_it_names_or_else_the_default(fields, plain, with_default):
    assert chosen(one_model(lora=ADAPTERS), **fields) == plain
    assert chosen(one_model(lora=ADAPTERS, default_lora="Poet"), **fields) == with_default


def test_an_unknown_name_is_refused_only_where_the_base_model_would_answer_for_an_adapter():
    assert chosen(one_model(), model="sq") == "base"
    with pytest.raises(ModelNotFoundError, match=r"model 'sq' not found; this server offers base, sql, Poet$"):
        chosen(one_model(lora=ADAPTERS), model="sq")
    models = one_model(lora=ADAPTERS, default_lora="Poet")
    assert chosen(models, model="gpt-4") == "Poet"
    assert chosen(models, model="gpt-4", lora="sql") == "sql"
    assert [offer.name for offer in asyncio.run(models.offered())] == ["Poet", "base", "sql"]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"lora": "sq"}, "lora is 'sq', but the model has no such adapter; its adapters are sql, Poet"),
        ({"model": "sql", "lora": "Poet"}, "model names the adapter sql, but lora asks for Poet"),
        ({"model": "sql", "lora": ""}, "lora asks for none"),
        ({"lora": [{"id": 0, "scale": 1}]}, "must be the name of one adapter"),
        ({"lora": 0}, "must be the name of one adapter"),
        ({"lora": "sql", "options": {"lora": "Poet"}}, "the same setting, but differ"),
    ],
)
def test_a_choice_that_cannot_be_honoured_is_refused(fields, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        chosen(one_model(lora=ADAPTERS), **fields)


def test_the_engine_gives_its_default_to_a_client_that_chooses_nothing():
    config = EngineConfig(lora=ADAPTERS, default_lora="Poet")
    model = type(MODEL)(**vars(MODEL) | {"adapters": {"sql": "1", "Poet": "2"}})
    assert [adapter_digest(lora, config, model) for lora in (None, "", "sql")] == ["2", "", "1"]
    with pytest.raises(InvalidRequestError, match="no such adapter; load one with --lora"):
        adapter_digest("sql", EngineConfig(), MODEL)
