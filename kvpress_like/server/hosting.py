"""Starting and stopping: the socket, the two threads, and the signals."""

import signal
import socket
import threading
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn

from ..compress.ceiling import Ceiling
from ..engine.engine import Engine
from ..engine.scheduler import Request
from ..inputs.prompts import ContextPrompt
from .app import make_app
from .config import Config
from .connections import Connection
from .exchange import Service
from .origins import guarded
from .owners import owners_of
from .planning import RequestPlanner
from .store import Store
from .worker import Worker


def bind(host: str, port: int) -> socket.socket:
    """Claim the address before the model loads. Connections are refused until the server runs."""
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind, protocol)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except OSError as error:
        raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from error
    return listener


class Server:
    def __init__(self, engine: Engine, config: Config, listener: socket.socket, log_level: str = "info") -> None:
        if config.press is not None:
            config.press.post_init_from_model(engine.model)
            engine.refresh()
        self.store = Store(engine, config.cache_bytes, config.open_folder())
        owners = owners_of(config.api_keys, self.store.folder)
        planners = {key: RequestPlanner(self.store, config, owner) for key, owner in owners.items()}
        self.planner, self.worker = next(iter(planners.values())), Worker(self.store, config.max_rows)
        self._warm_up(engine, config)
        app = guarded(make_app(Service(config, planners, self.worker)), config, listener.getsockname()[0])
        http: Any = partial(Connection, stall_seconds=config.stall_seconds)
        self._http = uvicorn.Server(
            uvicorn.Config(app, http=http, ws="none", log_level=log_level, lifespan="off", server_header=False)
        )
        self._listener = listener
        listener.listen(self._http.config.backlog)

    def _warm_up(self, engine: Engine, config: Config) -> None:
        """Refuse settings that no request could run under, and spare the first one the model's one-time work."""
        engine.check(config.variant, self.planner.reading, 0)
        if config.max_cache_bytes is not None:
            engine.check_growth(config.variant)
            Ceiling(engine.runner, config.variant).check(0, answering=True, n_more=None)
        [(context, _)] = engine.compress(ContextPrompt((), ""), [config.variant], self.planner.reading)
        with suppress(ValueError):  # a request that needs it will be told
            engine.grammars.vocabulary  # noqa: B018
        options = {"max_new_tokens": 2, "ignore_eos": True, "prompt_lookup_num_tokens": config.prompt_lookup_num_tokens}
        engine.scheduler().finish([Request(context, engine.prompts.encode("Hello there"), engine.options(options))])

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def handle_signals(self) -> None:
        """SIGTERM and Ctrl-C drain; a second Ctrl-C does not wait."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._http.handle_exit)

    def drain(self) -> None:
        """Take no new connections, and let `run` return once the accepted requests are answered."""
        self._http.should_exit = True

    def run(self) -> None:
        """The model stays on the calling thread, which has its device and its OpenMP pool; HTTP gets a new one."""
        failures: list[BaseException] = []

        def serve() -> None:
            try:
                self._http.run([self._listener])
            except BaseException as error:
                failures.append(error)
            finally:
                self.worker.stop()

        thread = threading.Thread(target=serve, name="http", daemon=True)
        thread.start()
        try:
            self.worker.run()
        finally:
            self._http.should_exit = self._http.force_exit = True
            thread.join()
            self.store.close()
        if failures:
            raise failures[0]
