"""One request that needs the model, from its body to the last byte of its response."""

import asyncio
import hmac
import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from . import ollama_api, openai_api
from .config import Config
from .errors import ApiError, explained
from .fields import Generation
from .pieces import Piece
from .planning import RequestPlanner
from .tickets import Plan, Ticket
from .worker import Worker

ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 408: {"Connection": "close"}}


def json_response(data: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, which can also carry a lone surrogate that a client sent."""
    return Response(json.dumps(data), status, headers, "application/json")


def error_response(path: str, error: ApiError) -> Response:
    api = ollama_api if path.startswith("/api/") else openai_api
    return json_response(api.error_body(error), error.status, ERROR_HEADERS.get(error.status))


async def read_body(request: Request, config: Config) -> bytearray:
    body, limit, seconds = bytearray(), config.max_body_bytes, config.body_seconds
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
    return body


def from_json(body: bytearray) -> dict[str, Any]:
    try:
        data = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ApiError(400, "the body must be a JSON object")
    return data


class Service:
    """What the exchanges share. Only the event loop's thread touches it."""

    def __init__(self, config: Config, planners: Mapping[str, RequestPlanner], worker: Worker) -> None:
        """The planners are by API key."""
        self.config, self.planners, self.worker = config, planners, worker
        self.n_requests = 0
        self.tokenizing = anyio.CapacityLimiter(2)  # a long text takes many times its size in memory

    async def authorize(self, request: Request) -> RequestPlanner:
        """Gives the planner of the request's API key."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        sent = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        for key, planner in self.planners.items():
            if not self.config.api_keys or hmac.compare_digest(sent, key.encode()):
                return planner
        raise ApiError(401, "send this server's API key as `Authorization: Bearer KEY`", code="invalid_api_key")


class Exchange(Response):
    """A response that does all its work while it is sent, so that a disconnect ends that work at any stage."""

    def __init__(self, service: Service, planner: RequestPlanner) -> None:
        super().__init__()
        self.service, self.planner, self.config = service, planner, service.config
        self.tickets: list[Ticket] = []
        self.events: asyncio.Queue[Piece | ApiError] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, limit = self.service, self.config.max_rows + self.config.max_queue
        try:
            body = await read_body(Request(scope, receive), self.config)
            if service.n_requests >= limit:
                raise ApiError(429, f"the server is busy with {limit} requests: try again later", code="queue_full")
        except ApiError as error:
            return await self._counted(scope, error_response(scope["path"], error))(scope, receive, send)
        except ClientDisconnect:
            return None

        async def respond() -> None:
            response = self._counted(scope, await self._response(scope["path"], body))
            if isinstance(response, StreamingResponse):
                await response.stream_response(send)
            else:
                await response(scope, receive, send)

        service.n_requests += 1
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(respond)
                await receive()  # after the body, the one message left says that the response or the client has gone
                tasks.cancel_scope.cancel()
        finally:
            service.n_requests -= 1
            service.worker.cancel(self.tickets)

    def _counted(self, scope: Scope, response: Response) -> Response:
        self.service.worker.metrics.responses.labels(scope["path"], response.status_code).inc()
        return response

    async def _response(self, path: str, body: bytearray) -> Response:
        try:
            return await self.answer(body)
        except Exception as error:
            return error_response(path, explained(error))

    async def answer(self, body: bytearray) -> Response:
        raise NotImplementedError

    def submit(self, plans: Sequence[Plan], streamed: bool) -> None:
        notify = partial(_post, asyncio.get_running_loop(), self.events.put_nowait)
        self.tickets = [Ticket(plan, notify, i, streamed) for i, plan in enumerate(plans)]
        self.service.worker.submit(self.tickets)

    async def next_piece(self) -> Piece:
        event = await self.events.get()
        if isinstance(event, ApiError):
            raise event
        return event


class Generating(Exchange):
    def __init__(self, service: Service, planner: RequestPlanner, kind: type[Generation]) -> None:
        super().__init__(service, planner)
        self.kind = kind

    async def answer(self, body: bytearray) -> Response:
        request, plans = await anyio.to_thread.run_sync(self._planned, body, limiter=self.service.tokenizing)
        self.submit(plans, request.stream)
        if request.stream:
            # The status line waits for the first text, so that a prefill's failure gets a status of its own.
            chunks = self._chunks(request, await self.next_piece() if plans else None)
            return StreamingResponse(chunks, media_type=request.media_type, headers={"Cache-Control": "no-cache"})
        pieces = sorted([await self.next_piece() for _ in plans], key=lambda piece: piece.index)
        return json_response(request.whole(self.config.names[0], pieces))

    def _planned(self, body: bytearray) -> tuple[Generation, list[Plan]]:
        request = self.kind.parse(from_json(body))
        return request, self.planner.plans(request)

    async def _chunks(self, request: Generation, piece: Piece | None) -> AsyncIterator[str]:
        model, latest, n_open = self.config.names[0], dict[int, Piece](), len(self.tickets)
        try:
            while piece is not None:
                latest[piece.index], n_open = piece, n_open - (piece.ending is not None)
                yield request.chunk(model, piece, list(latest.values()))
                piece = await self.next_piece() if n_open else None
        except ApiError as error:
            yield request.error_chunk(error)
        else:
            yield request.last_chunk(model, list(latest.values()))


def _post(loop: asyncio.AbstractEventLoop, put: Callable[[Any], None], event: Piece | ApiError) -> None:
    with suppress(RuntimeError):  # the loop has closed, and the client with it
        loop.call_soon_threadsafe(put, event)
