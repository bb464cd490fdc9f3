"""One model with its store and its worker: all of a server but the port. A replica is one of these."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import anyio
from prometheus_client import Metric

from ..compress.ceiling import Ceiling
from ..engine.engine import Engine
from ..engine.request import Request
from ..inputs.prompts import ContextPrompt
from .errors import ApiError, explained
from .planning.planner import RequestPlanner
from .planning.tickets import Plan, Ticket
from .protocols.pieces import Piece
from .settings import Settings
from .storage.eviction import Limits
from .storage.owners import Owner
from .storage.store import Store
from .worker import Worker

Result = TypeVar("Result")
TOKENIZING = 2  # requests at a time, since a long text takes many times its size in memory


@dataclass(frozen=True)
class Sent:
    """A response's body, or more of a stream."""

    text: str
    counts: Mapping[str, float]
    """For the log, so far."""
    streamed: bool = False
    last: bool = True


@dataclass(frozen=True)
class Call:
    """A request that has been let in. It can be pickled, and so can all that answers it."""

    answer: Callable[["Exchange"], AsyncGenerator[Sent, None]]
    key: str
    """The name of its API key."""
    body: bytes = b""
    name: str = ""
    """The variable part of its path."""
    session: str = ""
    """With replicas, 16 hex digits that are equal for the turns of a conversation."""


class Service:
    """`run` is for the thread that has made it, and the coroutines for one event loop."""

    def __init__(self, engine: Engine, settings: Settings, owners: Mapping[str, Owner]) -> None:
        if settings.press is not None:
            settings.press.post_init_from_model(engine.model)
            engine.refresh()
        everyone = list(owners.values())
        self.engine, self.settings, self.started = engine, settings, int(time.time())
        self.store = Store(engine, Limits(settings.cache_bytes, everyone), settings.open_folder(everyone))
        self.planners = {name: RequestPlanner(self.store, settings, owner) for name, owner in owners.items()}
        self.planner, self.worker = next(iter(self.planners.values())), Worker(self.store, settings.max_rows)
        self.tokenizing = anyio.CapacityLimiter(TOKENIZING)
        self.tokenizing_for = {name: anyio.CapacityLimiter(TOKENIZING - (len(owners) > 1)) for name in owners}
        self._warm_up(engine, settings)

    def run(self) -> None:
        """Until the worker is stopped."""
        try:
            self.worker.run()
        finally:
            self.store.close()

    async def respond(self, call: Call) -> AsyncGenerator[Sent | ApiError, None]:
        """Closing it ends the request's work, at any stage."""
        exchange = Exchange(self, call)
        try:
            async for sent in call.answer(exchange):
                yield sent
        except Exception as error:
            yield explained(error)
        finally:
            self.worker.cancel(exchange.tickets)

    async def status(self) -> dict[str, int]:
        return await anyio.to_thread.run_sync(self.worker.status)

    async def metrics(self) -> list[Metric]:
        return await anyio.to_thread.run_sync(list, self.worker.metrics.collect())

    def _warm_up(self, engine: Engine, settings: Settings) -> None:
        """Refuse settings that no request could run under, and spare the first one the model's one-time work."""
        engine.check_config(settings.config, self.planner.reading)
        if settings.max_cache_bytes is not None:
            engine.check_growth(settings.config)
            Ceiling(engine.runner, settings.config).check(0, answering=True, n_more=None)
        [(context, _)] = engine.compress(ContextPrompt((), ""), [settings.config], self.planner.reading)
        with suppress(ValueError):  # a request that needs it will be told
            engine.grammars.vocabulary  # noqa: B018
        options = {
            "max_new_tokens": 2,
            "ignore_eos": True,
            "prompt_lookup_num_tokens": settings.prompt_lookup_num_tokens,
        }
        engine.scheduler().finish(
            [Request(context, engine.prompts.encode("Hello there"), engine.sampling_params(options))]
        )


class Exchange:
    """What a route has to answer one call with."""

    def __init__(self, service: Service, call: Call) -> None:
        self.service, self.call, self.planner = service, call, service.planners[call.key]
        self.tickets: list[Ticket] = []
        self._events: asyncio.Queue[Piece | ApiError] = asyncio.Queue()

    async def tokenizing(self, work: Callable[[dict[str, Any]], Result]) -> Result:
        """Give the body to some work on another thread. No key can keep all those threads to itself."""
        async with self.service.tokenizing_for[self.call.key]:
            return await anyio.to_thread.run_sync(
                lambda: work(from_json(self.call.body)), limiter=self.service.tokenizing
            )

    def submit(self, plans: Sequence[Plan], streamed: bool) -> None:
        """In place of any earlier ones."""
        self.service.worker.cancel(self.tickets)
        self._events = asyncio.Queue()
        notify = partial(_post, asyncio.get_running_loop(), self._events.put_nowait)
        self.tickets = [Ticket(plan, notify, self.planner.owner.tag, i, streamed) for i, plan in enumerate(plans)]
        self.service.worker.submit(self.tickets)

    async def next_piece(self) -> Piece:
        event = await self._events.get()
        if isinstance(event, ApiError):
            raise event
        return event


def from_json(body: bytes) -> dict[str, Any]:
    try:
        data = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ApiError(400, "the body must be a JSON object")
    return data


def _post(loop: asyncio.AbstractEventLoop, put: Callable[[Any], None], event: Piece | ApiError) -> None:
    with suppress(RuntimeError):  # the loop has closed, and the client with it
        loop.call_soon_threadsafe(put, event)
