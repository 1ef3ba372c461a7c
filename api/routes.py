"""The list of what is served. A new API is a folder whose `routes.py` has an `API`, and an entry here."""

from vsgl.api import operations
from vsgl.api.completions import routes as completions
from vsgl.api.embeddings import routes as embeddings
from vsgl.api.http.app import App
from vsgl.api.http.bodies import BodyReader
from vsgl.api.messages import routes as messages
from vsgl.api.models import Models
from vsgl.api.ollama import routes as ollama
from vsgl.api.page import routes as page
from vsgl.api.responses import routes as responses
from vsgl.api.service import Service

APIS = (completions.API, responses.API, messages.API, embeddings.API, ollama.API, operations.API, page.API)


def create_app(models: Models) -> App:
    return App(APIS, Service(models, BodyReader()))
