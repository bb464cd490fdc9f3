"""What is on which card, and the record of what the cards have done."""

import inspect
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

CPU = torch.device("cpu")
NOT_CALLERS = str(Path(__file__).parent), str(Path(torch.__file__).parent)


class DeviceFault(BaseException):
    """No `Exception`, so that a fallback cannot swallow it."""


class Cards:
    def __init__(self) -> None:
        self.current = 0
        """The card that "cuda" means, and that Triton launches on."""
        self.capabilities: dict[int, tuple[int, int]] = {}
        """Of the cards that are no H100, by their number."""
        self.target = CPU
        """Where the call in progress runs."""
        self.storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self.operators, self.waits = Counter[str](), Counter[str]()
        """By name, and by the line that waited."""
        self.launches: list[tuple[str, int, torch.device]] = []
        """Of Triton kernels, as (kernel, layer, card)."""
        self.held = self.peak = 0
        """The bytes on all cards, and the most that they have been."""

    def clear(self) -> None:
        self.peak = self.held
        for record in (self.operators, self.waits, self.launches):
            record.clear()

    def named(self, device: Any) -> torch.device:
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return torch.device("cuda", self.current) if device.type == "cuda" and device.index is None else device

    @contextmanager
    def selected(self, device: Any) -> Iterator[None]:
        """`torch.cuda.device`."""
        before, self.current = self.current, self.current if device in (-1, None) else self.named(device).index
        try:
            yield
        finally:
            self.current = before

    def wait(self) -> None:
        self.waits[caller()] += 1

    def tag(self, result: Any, inputs: Sequence[Tensor]) -> Any:
        """Put the result's new storages on the card that the call runs on."""
        for tensor in tensors_in(result) if self.target.type == "cuda" else ():
            storage: Any = tensor.untyped_storage()
            if not hasattr(storage, "card") and all(storage is not one.untyped_storage() for one in inputs):
                storage.card = self.target
                self.storages.add(storage)
                self._hold(storage.nbytes())
                weakref.finalize(storage, self._hold, -storage.nbytes()).atexit = False
        return result

    def _hold(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)

    def holder_of(self, address: int) -> torch.device | None:
        """The card with live memory at an address, or None."""
        return next((one.card for one in self.storages if 0 <= address - one.data_ptr() < one.nbytes()), None)


def place(tensor: Tensor) -> torch.device:
    return getattr(tensor.untyped_storage(), "card", CPU) if tensor.layout == torch.strided else CPU


def tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def caller() -> str:
    frame: Any = inspect.currentframe()
    while frame.f_code.co_filename.startswith(NOT_CALLERS):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def fault(what: str) -> NoReturn:
    raise DeviceFault(f"{caller()}: {what}")
