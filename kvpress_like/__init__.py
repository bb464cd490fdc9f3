"""KV-cache compression for Transformers. Importing it registers `pipeline("kv-press-text-generation")`."""

import importlib
from typing import TYPE_CHECKING, Any

from .registration import TASK as TASK
from .registration import register_task

if TYPE_CHECKING:
    from .chat import Chat as Chat
    from .kv.config import Variant as Variant
    from .kv.context import CompressedContext as CompressedContext
    from .layer import Layer as Layer
    from .pipeline import KVPressTextGenerationPipeline as KVPressTextGenerationPipeline
    from .press import Needs as Needs
    from .presses import *  # noqa: F403

__version__ = "0.1.0"

# Names load on first use, so that the command line starts without PyTorch. The presses' are in `presses.__all__`.
_HOMES = {
    "Chat": ".chat",
    "CompressedContext": ".kv.context",
    "KVPressTextGenerationPipeline": ".pipeline",
    "Layer": ".layer",
    "Needs": ".press",
    "SUPPORTED_MODELS": ".compat",
    "Variant": ".kv.config",
}
_SUBMODULES = ("evaluation", "presses", "utils")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f".{name}", __name__)
    if name in _HOMES:
        __getattr__("presses")  # a saved context names its press, whose class must be known by then
        return getattr(importlib.import_module(_HOMES[name], __name__), name)
    if name == "__all__":
        return [*_HOMES, *__getattr__("presses").__all__]
    if (name[:1].isupper() or name == "make_press") and name in __getattr__("presses").__all__:
        return getattr(__getattr__("presses"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*globals(), *__getattr__("__all__")])


register_task()
