"""The HTTP app in front of a client that a test has, with no launcher."""

from types import SimpleNamespace

from vsgl.api.models import OneModel
from vsgl.api.routes import create_app
from vsgl.runtime.config import EngineConfig


def app_for(client):
    return create_app(OneModel(SimpleNamespace(client=client), EngineConfig()))
