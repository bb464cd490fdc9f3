"""The `kvpress-like` command."""

import os
import sys
import warnings
from typing import Annotated, Any

import typer

from .. import __version__
from . import answer, bench, calibrate, catalogue, evaluate, serve
from .common import stderr

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(answer.ask)
app.command()(answer.compress)
app.command()(catalogue.presses)
app.command()(calibrate.calibrate)
app.command("eval")(evaluate.evaluate)
app.command()(evaluate.report)
app.command()(bench.bench)
app.command()(serve.serve)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Compress a language model's KV cache, answer from it, and measure what that costs."""


def _say(kind: str, message: Any) -> None:
    stderr.print(f"{kind}: {' '.join(str(message).split())}", soft_wrap=True)


def main() -> None:
    """Runs the command. A user's mistake ends in one line; KVPRESS_LIKE_DEBUG=1 shows the traceback instead."""
    warnings.showwarning = lambda message, *where, **more: _say("warning", message)
    try:
        sys.exit(app(prog_name="kvpress-like", standalone_mode=False))
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        if hasattr(error, "format_message"):  # a usage error; the one for a bare command has shown the help already
            if message := error.format_message():
                _say("error", message)
            sys.exit(2)
        expected = isinstance(error, ValueError | TypeError | OSError | ImportError | MemoryError)
        if os.environ.get("KVPRESS_LIKE_DEBUG") or not (expected or type(error).__name__ == "OutOfMemoryError"):
            raise
        _say("error", error)
        sys.exit(1)
