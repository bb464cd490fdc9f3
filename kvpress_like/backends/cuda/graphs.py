"""Capturing a call as a CUDA graph, and telling beforehand whether it can be."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...internals.pytorch import COPIES, GROUPED_PRODUCT, TorchDispatchMode, tree_leaves
from ...model.cards import has_grouped_products

WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
WAITING = {"lift_fresh", "grouped_mm_fallback"}  # a tensor from a Python value, and a loop over experts
INDEXING = {"index", "index_put", "index_put_"}

_capturing = threading.Lock()  # a capture begins by waiting for the whole device, which would break another


class Recorder:
    """The graphs of one model. They share their memory, so each output must be read before the next replay."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pool = device, torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(device)
        self.last: torch.cuda.Stream | None = None
        self.graphs: list[torch.cuda.CUDAGraph] = []  # freeing one would free cuBLAS's workspace, which all use

    @contextmanager
    def turn(self) -> Iterator[None]:
        """On the model's device, and after the last turn even if that was on another thread's stream."""
        # Under autocast, a graph would point to casts of the weights that are freed when the block ends.
        with torch.cuda.device(self.device), torch.autocast("cuda", enabled=False):
            stream = torch.cuda.current_stream()
            if self.last is not None and self.last != stream:
                stream.wait_stream(self.last)
            self.last = stream
            yield

    def capture(self, work: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        """A function that does the work again, and the tensor that it fills."""
        graph = torch.cuda.CUDAGraph()
        self.graphs.append(graph)
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with _capturing, torch.cuda.stream(self.stream):
                for _ in range(2):  # libraries set themselves up for a stream on first use
                    work()
                # Begun in inference mode, a capture leaves the generator a state that the user's own could not update.
                with (
                    _uncollected(),
                    torch.inference_mode(False),
                    torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"),
                    torch.inference_mode(),
                ):
                    output = work()
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)
        return graph.replay, output


@contextmanager
def _uncollected() -> Iterator[None]:
    """Collecting another model's graph during a capture would end the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class HostWatch(TorchDispatchMode):
    """Notes the first operator that a graph could not hold: one that waits for the device, or brings data to it.

    A capture that fails can leave CUDA in a bad state, so this is asked first. Unlike PyTorch's own debug mode for
    synchronisation, it sees only its thread.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # inference mode hands over composite operators whole, which hides what they do
            if func.namespace == "aten" and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        if name in INDEXING:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif name == GROUPED_PRODUCT:
            waits = not has_grouped_products(args[0].device, args[0].dtype)
        else:
            waits = name in WAITING or not WAITING_TAGS.isdisjoint(func.tags)
        # A scalar on the host enters arithmetic as an argument, with no copy.
        tensors = [one for one in tree_leaves((args, kwargs, result)) if isinstance(one, Tensor)]
        devices = {one.device for one in tensors if one.dim() or not one.is_cpu or name in COPIES}
        if self.found is None and self.device in {one.device for one in tensors} and (waits or len(devices) > 1):
            self.found = name
        return result
