"""Telling the errors that a fallback may absorb from those that must reach the user."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

# PyTorch's CPU and MPS allocators, cuBLAS and Triton all raise a plain RuntimeError, so only the text tells.
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
DEVICE_ERROR = ("CUDA error", "CUDA driver error", "Error [CUDA]", "CUBLAS_STATUS", "CUDNN_STATUS")
# CUDA's ways of declining one graph or one kernel, which leave the device in order.
DECLINED = ("stream is capturing", "error during capture", "no kernel image", "kernel image is invalid")


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(one, MemoryError | torch.OutOfMemoryError) or _says(one, OUT_OF_MEMORY) for one in _causes(error)
    )


def is_device_error(error: BaseException) -> bool:
    faults = (one for one in _causes(error) if isinstance(one, torch.AcceleratorError) or _says(one, DEVICE_ERROR))
    return any(not _says(one, DECLINED) for one in faults)


def not_finite(what: str) -> FloatingPointError:
    return FloatingPointError(
        f"the model's {what} are not finite: if it runs in float16 it has overflowed, so load it in bfloat16 or "
        f"float32; otherwise its weights or the press's result are damaged"
    )


@dataclass
class Attempt:
    failure: str | None = None


@contextmanager
def attempt(*expected: type[Exception]) -> Iterator[Attempt]:
    """Absorb these errors, and describe one in `failure`. Running out of memory and device errors always pass."""
    outcome = Attempt()
    try:
        yield outcome
    except expected as error:
        if is_out_of_memory(error) or is_device_error(error):
            raise
        outcome.failure = f"{type(error).__name__}: {str(error).strip():.600}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Compilers wrap the errors that they meet."""
    while error is not None:
        yield error
        error = error.__cause__


def _says(error: BaseException, phrases: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
