"""The routes."""

import hmac
import time
from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from . import ollama_api, openai_api
from .errors import ApiError
from .exchange import Exchange, Service, error_response, json_response
from .fields import Generation

GENERATING: dict[str, type[Generation]] = {
    "/v1/chat/completions": openai_api.ChatCompletion,
    "/v1/completions": openai_api.Completion,
    "/api/chat": ollama_api.OllamaChat,
    "/api/generate": ollama_api.OllamaGenerate,
}


def make_app(service: Service) -> FastAPI:
    config, started = service.config, int(time.time())
    tags = [ollama_api.model_card(name, started, service.worker.engine.model) for name in config.names]
    app = FastAPI(openapi_url=None)

    async def authorize(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if config.api_key is not None and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), config.api_key.encode())
        ):
            raise ApiError(401, "send this server's API key as `Authorization: Bearer KEY`", code="invalid_api_key")

    def generating(kind: type[Generation]) -> Callable[[], Awaitable[Response]]:
        async def generate() -> Response:
            return Exchange(service, kind)

        return generate

    guarded = APIRouter(dependencies=[Depends(authorize)])
    for path, kind in GENERATING.items():
        guarded.post(path)(generating(kind))

    @guarded.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [openai_api.model_card(n, started) for n in config.names]})

    @guarded.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        service.planner.check_model(name)
        return json_response(openai_api.model_card(name or config.names[0], started))

    @guarded.get("/api/tags")
    async def list_tags() -> Response:
        return json_response({"models": tags})

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok", "requests": service.n_requests, **service.worker.status()})

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(request.scope["path"], error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        response = error_response(path, ApiError(error.status_code, f"{error.detail}: {request.method} {path:.100}"))
        response.headers.update(error.headers or {})
        return response

    app.include_router(guarded)
    return app
