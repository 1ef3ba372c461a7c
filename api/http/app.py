"""What an API is to the server, and the app that several of them make together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vsgl.api.http.errors import openai_error_response
from vsgl.api.service import Service, releasing_leases
from vsgl.protocol.errors import EngineError

ErrorShape = Callable[[str, int], Response]  # It is given the message and the status.


@dataclass(frozen=True)
class Api:
    router: Callable[[Service], APIRouter]
    # By a glob of the path, since a request may be refused before it finds a route. Other paths have OpenAI's shape.
    error_shapes: Mapping[str, ErrorShape] = field(default_factory=dict)
    open_paths: tuple[str, ...] = ()  # The API key guards every path but these.


class App:
    def __init__(self, apis: Sequence[Api], service: Service) -> None:
        self.error_shapes = {glob: shape for api in apis for glob, shape in api.error_shapes.items()}
        self.open_paths = {path for api in apis for path in api.open_paths}
        self.routes = FastAPI(openapi_url=None)
        self.routes.add_middleware(releasing_leases)
        for api in apis:
            self.routes.include_router(api.router(service))
        self.routes.exception_handler(EngineError)(self._on_engine_error)
        self.routes.exception_handler(HTTPException)(self._on_http_error)
        self.routes.exception_handler(ClientDisconnect)(self._on_body_cut_off)

    def refuse(self, message: str, status: int, path: str) -> Response:
        """An error in the shape that the clients of this path expect."""
        for glob, shape in self.error_shapes.items():
            if fnmatchcase(path, glob):
                return shape(message, status)
        return openai_error_response(message, status)

    async def _on_engine_error(self, request: Request, error: EngineError) -> Response:
        return self.refuse(str(error), error.status, request.url.path)

    async def _on_http_error(self, request: Request, error: HTTPException) -> Response:
        path = request.url.path
        return self.refuse(f"{error.detail}: {request.method} {path}", error.status_code, path)

    async def _on_body_cut_off(self, request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=400)
