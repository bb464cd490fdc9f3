"""Compiling the kernels once for this processor, and running them on PyTorch's own threads."""

import ctypes
import functools
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch
from numba.core import event

from ...internals.pytorch import cpu_library
from ...kv import codes
from .. import sources
from ..base import UnavailableError
from . import bulk, kernels, vectors

STORAGE = {torch.float32: vectors.FLOAT32, torch.bfloat16: vectors.BFLOAT16, torch.float16: vectors.FLOAT16}
SOURCES = *sorted(Path(__file__).parent.glob("*.py")), Path(sources.__file__), Path(codes.__file__)
# Numba would notice a change only in the file of the function that it was given.
REVISION = zlib.crc32(b"".join(path.read_bytes() for path in SOURCES))


class Kernels:
    """For weights and entries of one dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        if dtype == torch.float16 and not vectors.FEATURES.get("f16c", "sse2" not in vectors.FEATURES):
            raise UnavailableError("this processor cannot convert float16")
        # A task of PyTorch's pool: its threads and ours cannot spin against each other, and its settings hold.
        self._parallel_for = cpu_library().torch_parallel_for
        self._parallel_for.argtypes = [ctypes.c_int64] * 5
        self.parallel: Any = ctypes.cast(self._parallel_for, ctypes.c_void_p).value
        with event.install_listener("numba:run_pass", _Notice(dtype)):
            self.product, self.attend_parts, self.attend, self.step = (
                _compiled(kernel, dtype)
                for kernel in (kernels.product, kernels.attend_parts, kernels.attend, kernels.step)
            )
            self.product_of_many = _compiled(bulk.product_of_many, dtype)
            self.attend_causally = _compiled(bulk.attend_causally, torch.float32)

    def in_parallel(self, kernel: Any, job: np.ndarray) -> None:
        self._parallel_for(0, torch.get_num_threads(), 1, kernel.address, job.ctypes.data)

    @staticmethod
    def run(kernel: Any, job: np.ndarray) -> None:
        """ctypes lets other Python threads run meanwhile."""
        _TASK(kernel.address)(job.ctypes.data, 0, job.ctypes.data)


kernels_for = functools.cache(Kernels)
_TASK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def _compiled(kernel: Callable[..., None], dtype: torch.dtype) -> Any:
    # Numba names its files after the function, and processes that compile at once must not share one.
    named = FunctionType(kernel.__code__, kernel.__globals__)
    named.__qualname__ = f"{kernel.__name__}_{str(dtype).removeprefix('torch.')}_{REVISION:08x}"
    signature = numba.void(numba.int64, numba.int64, numba.types.CPointer(STORAGE[dtype]))
    with suppress(RuntimeError):  # no folder is writable; any other error comes again below
        return numba.cfunc(signature, error_model="numpy", cache=True)(named)
    return numba.cfunc(signature, error_model="numpy")(named)


class _Notice(event.Listener):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype: torch.dtype | None = dtype

    def on_start(self, event: Any) -> None:
        if self.dtype is not None:
            print(f"kvpress_like: compiling the CPU kernels for {self.dtype}, which is done once", file=sys.stderr)
        self.dtype = None

    def on_end(self, event: Any) -> None:
        pass
