"""kvpress in a process of its own, since it needs an older Transformers and patches it on import."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..press import BasePress

PACKAGE = "kvpress_like_bench"


class PeerError(OSError):
    """kvpress could not do what it was asked."""


def describe(value: Any) -> Any:
    """A press as its class and the arguments that are not defaults, which kvpress names as we do."""
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if not isinstance(value, BasePress):
        return value
    given = {f.name: getattr(value, f.name) for f in fields(value) if f.init and getattr(value, f.name) != f.default}
    return {"class": type(value).__name__, "arguments": {name: describe(item) for name, item in given.items()}}


def find_python(python: str) -> str:
    """Its absolute path, with links left as they are: a virtual environment's Python is one."""
    if (found := shutil.which(Path(python).expanduser())) is None:
        raise ValueError(
            f"--kvpress-python must be the Python of an environment with kvpress, and {python} is no program"
        )
    found = str(Path(found).absolute())
    check = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('kvpress'))"
    if subprocess.run([found, "-c", check], capture_output=True).returncode:
        raise ValueError(f"{python} has no kvpress: install it with `{python} -m pip install kvpress==0.5.5`")
    return found


@contextmanager
def peer_process(python: str) -> Iterator[Callable[[dict[str, Any]], dict[str, Any]]]:
    """Gives a function that sends `peer.main` a request and waits for the reply."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as log:
        # A copy under its own name, so that nothing else of our environment reaches that one's path.
        shutil.copytree(Path(__file__).parent, Path(folder, PACKAGE), ignore=shutil.ignore_patterns("__pycache__"))
        start = f"import sys; sys.path[0] = sys.argv[1]; from {PACKAGE}.peer import main; main()"
        pipe = subprocess.PIPE
        process = subprocess.Popen([python, "-c", start, folder], stdin=pipe, stdout=pipe, stderr=log, text=True)

        def ask(request: dict[str, Any]) -> dict[str, Any]:
            assert process.stdin is not None and process.stdout is not None
            with suppress(BrokenPipeError):
                print(json.dumps(request), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                log.seek(0)
                last = log.read().strip().rpartition("\n")[2]
                raise PeerError(f"kvpress's process ended with status {process.wait()}: {last}")
            if "error" in (reply := json.loads(line)):
                raise PeerError(f"kvpress failed with {reply['error']}")
            return reply

        with suppress(BrokenPipeError), process:
            try:
                yield ask
            finally:
                process.kill()
