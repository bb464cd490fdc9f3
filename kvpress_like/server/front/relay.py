"""One request, from its body to the last byte of its response."""

import json
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from typing import Any, Protocol

import anyio
from fastapi import Request, Response
from prometheus_client import Metric
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..errors import ApiError
from ..keys import ApiKey
from ..protocols import anthropic_api, ollama_api, openai_api
from ..routes import GENERATING, Route
from ..service import Call, Sent
from ..settings import Settings
from .access import Access

RETRY = {"Retry-After": "1"}
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: RETRY, 503: RETRY}


class Backend(Protocol):
    """A `Service`, or replicas of one."""

    def respond(self, call: Call) -> AsyncGenerator[Sent | ApiError, None]: ...

    async def status(self) -> dict[str, int]:
        """An `ApiError` if it can answer no request."""

    async def metrics(self) -> list[Metric]: ...


def json_response(data: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(data), status, headers, "application/json")


def error_response(scope: Scope, error: ApiError) -> Response:
    """In the form of the protocol that the request speaks."""
    path, names = scope["path"], {name for name, _ in scope["headers"]}
    if path.startswith("/v1/messages") or b"anthropic-version" in names:
        body = anthropic_api.error_body(error)
    else:
        body = (ollama_api if path.startswith("/api/") else openai_api).error_body(error)
    return json_response(body, error.status, ERROR_HEADERS.get(error.status))


class Relay(Response):
    """A response that does all its work while it is sent, so that a disconnect ends that work at any stage."""

    def __init__(self, route: Route, key: ApiKey, access: Access, backend: Backend) -> None:
        super().__init__()
        self.route, self.key, self.access, self.backend = route, key, access, backend

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond(call: Call) -> None:
            await self._pass_on(call, scope, receive, send)
            place.close()  # now, since the client's next request may begin before these tasks have ended
            tasks.cancel_scope.cancel()

        try:
            body = await _read_body(Request(scope, receive), self.access.settings)
            with ExitStack() as place:
                if self.route.body:
                    place.enter_context(self.access.admitted(self.key))
                async with anyio.create_task_group() as tasks:
                    name = scope["path_params"].get("name", "")
                    tasks.start_soon(respond, Call(self.route.answer, self.key.name, body, name))
                    await receive()  # after the body, the one message left says that the client has gone
                    tasks.cancel_scope.cancel()
        except ApiError as error:
            await error_response(scope, error)(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _pass_on(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        kind, n_events = GENERATING.get(self.route.path), None
        async with aclosing(self.backend.respond(call)) as answer:
            async for sent in answer:
                if isinstance(sent, ApiError):
                    if n_events is None or kind is None:
                        return await error_response(scope, sent)(scope, receive, send)
                    sent = Sent(kind.error_chunk(sent, n_events), {"stream_status": sent.status}, streamed=True)
                scope["state"]["log"] |= sent.counts
                if not sent.streamed or kind is None:
                    return await Response(sent.text, media_type="application/json")(scope, receive, send)
                if n_events is None:
                    headers = [(b"content-type", kind.media_type.encode()), (b"cache-control", b"no-cache")]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                n_events = (n_events or 0) + sent.text.count("\n\n")
                await send({"type": "http.response.body", "body": sent.text.encode(), "more_body": not sent.last})
                if sent.last:
                    break


async def _read_body(request: Request, settings: Settings) -> bytes:
    body, limit, seconds = bytearray(), settings.max_body_bytes, settings.body_seconds
    declared = int(request.headers.get("content-length", 0))
    with anyio.move_on_after(seconds) as deadline:
        if declared <= limit:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    break
    if deadline.cancelled_caught:
        raise ApiError(408, f"the body did not arrive within {seconds:g} seconds")
    if max(declared, len(body)) > limit:
        raise ApiError(413, f"the body is larger than this server's limit of {limit} bytes", code="body_too_large")
    return bytes(body)
