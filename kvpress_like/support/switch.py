"""A process-wide setting that several threads may need at once."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any


class SharedSwitch:
    """The first thread to enter it enters `setting()`, and the last to leave it leaves that."""

    def __init__(self, setting: Callable[[], AbstractContextManager[Any]]) -> None:
        self._setting, self._entered, self._users, self._lock = setting, ExitStack(), 0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._entered.enter_context(self._setting())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._entered.close()
