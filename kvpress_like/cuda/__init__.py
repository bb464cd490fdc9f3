"""The CUDA paths."""

from typing import Any


def step_for(runner: Any) -> Any:
    """A callable like `decoding.ragged.twin_forward` bound to this runner, or None where it cannot run."""
    return None
