"""One line of JSON for each request. It holds nothing that the client has written, not even the path."""

import json
import logging
import secrets
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CollectorRegistry, Counter
from starlette.types import ASGIApp, Message, Receive, Scope, Send

NAME = "kvpress_like.requests"
ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's and Anthropic's
GONE = 499  # nginx's status for a client that has left before the response
logger = logging.getLogger(NAME)


class RequestLog:
    """The app adds to the line through `scope["state"]["log"]`."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self.app = app
        self._responses = Counter("kvpress_responses", "Responses", ["route", "status"], registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, now = time.perf_counter(), datetime.now(UTC).isoformat(timespec="milliseconds")
        line: dict[str, Any] = {"time": now, "id": f"req_{secrets.token_hex(12)}", "key": None, "status": GONE}
        line |= {"method": None, "route": None, "request_bytes": 0, "response_bytes": 0}
        scope.setdefault("state", {})["log"] = line

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                line["status"] = message["status"]
                message["headers"] = [*message["headers"], *((one.encode(), line["id"].encode()) for one in ID_HEADERS)]
            line["response_bytes"] += len(message.get("body", b""))
            if message["type"] == "http.response.body" and not message.get("more_body"):
                unrecorded.close()  # so a client that has its response finds it in the log and the metrics
            await send(message)

        async def counted() -> Message:
            message = await receive()
            line["request_bytes"] += len(message.get("body", b""))
            return message

        with ExitStack() as unrecorded:
            unrecorded.callback(self._record, scope, line, began)
            await self.app(scope, counted, sending)

    def _record(self, scope: Scope, line: dict[str, Any], began: float) -> None:
        if (route := scope.get("route")) is not None and scope["method"] in route.methods:
            line |= {"method": scope["method"], "route": route.path}
        if not (line["route"] or "").startswith("/health"):  # probes would drown the rest
            self._responses.labels(line["route"] or "", line["status"]).inc()
            logger.info(json.dumps(line | {"seconds": round(time.perf_counter() - began, 4)}))
