"""Imports of optional packages, failing with the command that installs them."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, which the package's `extra` provides."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(f"This needs the package {error.name}: pip install 'kvpress-like[{extra}]'") from error
