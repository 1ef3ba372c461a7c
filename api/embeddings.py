"""`/v1/embeddings` and `/v1/rerank`."""

from fastapi import APIRouter

from vsgl.api.bodies import BodyReader
from vsgl.client.client import Client
from vsgl.runtime.config import EngineConfig


def embedding_routes(client: Client, bodies: BodyReader, config: EngineConfig) -> APIRouter:
    return APIRouter()
