"""The routes."""

import time
from collections.abc import Awaitable, Callable
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from . import contexts_api, ollama_api, openai_api
from .errors import ApiError
from .exchange import Generating, Service, error_response, from_json, json_response, read_body
from .fields import Generation, validated
from .openapi import Bodies
from .planning import RequestPlanner

GENERATING: dict[str, type[Generation]] = {
    "/v1/chat/completions": openai_api.ChatCompletion,
    "/v1/completions": openai_api.Completion,
    "/api/chat": ollama_api.OllamaChat,
    "/api/generate": ollama_api.OllamaGenerate,
}


def make_app(service: Service) -> FastAPI:
    config, started = service.config, int(time.time())
    engine, positions = service.worker.engine, next(iter(service.planners.values())).positions
    authorized = Depends(service.authorize)
    tags = [ollama_api.model_card(name, started, engine.model) for name in config.names]
    app, bodies = FastAPI(title="kvpress-like", version=version("kvpress-like"), redoc_url=None), Bodies()

    def generating(kind: type[Generation]) -> Callable[..., Awaitable[Response]]:
        async def generate(planner: RequestPlanner = authorized) -> Response:
            return Generating(service, planner, kind)

        return generate

    guarded = APIRouter(dependencies=[authorized, Depends(HTTPBearer(auto_error=False))])
    for path, kind in GENERATING.items():
        guarded.post(path, name=kind.__name__, openapi_extra=bodies.of(kind))(generating(kind))
    contexts_api.add_routes(guarded, service, bodies)

    @guarded.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [openai_api.model_card(n, started) for n in config.names]})

    @guarded.get("/v1/models/{name:path}")
    async def get_model(name: str, planner: RequestPlanner = authorized) -> Response:
        planner.check_model(name)
        return json_response(openai_api.model_card(name or config.names[0], started))

    @guarded.get("/api/tags")
    async def list_tags() -> Response:
        return json_response({"models": tags})

    @guarded.get("/api/ps")
    async def list_loaded() -> Response:
        return json_response({"models": [ollama_api.loaded_card(tags[0], engine, positions)]})

    @guarded.post("/api/show", openapi_extra=bodies.of(ollama_api.ShowRequest))
    async def show_model(request: Request, planner: RequestPlanner = authorized) -> Response:
        asked = validated(ollama_api.ShowRequest, from_json(await read_body(request, config)), {})
        planner.check_model(asked.model or asked.name)
        return json_response(ollama_api.shown(tags[0], engine, positions))

    @guarded.get("/api/version")
    async def ollama_version() -> Response:
        return json_response({"version": ollama_api.VERSION})

    @guarded.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(service.worker.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.head("/")
    @app.get("/", response_class=PlainTextResponse)
    async def heartbeat() -> str:
        return "kvpress-like is running"

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok", "requests": service.n_requests, **service.worker.status()})

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(request.scope["path"], error)

    @app.exception_handler(ClientDisconnect)
    async def hung_up(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        response = error_response(path, ApiError(error.status_code, f"{error.detail}: {request.method} {path:.100}"))
        response.headers.update(error.headers or {})
        return response

    app.include_router(guarded)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(bodies.schemas)
    return app
