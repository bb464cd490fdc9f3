"""Doing as much at once as memory allows, and finding the one item that fails."""

import gc
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import torch

from ..support.errors import is_out_of_memory

Item = TypeVar("Item")


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@dataclass
class Batcher:
    """Runs work in batches of at most `size`. A batch that fails is run again in halves."""

    size: int
    """It halves whenever a batch runs out of memory."""
    isolate: bool = True
    """If not, any error but running out of memory is raised at once."""
    make_room: Callable[[], bool] = bool
    """Called when memory runs out. If it has freed some, the batch is tried again whole."""

    def run(
        self, work: Callable[[Sequence[Item]], Sequence[Any]], items: Sequence[Item], repeatable: bool = True
    ) -> Iterator[list[tuple[Item, Any]]]:
        """Batch by batch, each item with its result. One that fails even alone has its error instead."""
        while items:
            batch, items = items[: self.size], items[self.size :]
            try:
                results, again = work(batch), []
            except Exception as error:
                if not (self.isolate or is_out_of_memory(error)):
                    raise
                results, again = [error] * len(batch), self._recover(error, batch)
            if again and repeatable:
                for part in again:
                    yield from self.run(work, part)
            else:
                yield list(zip(batch, results, strict=True))
            del results  # they would take memory from the next batch

    def _recover(self, error: Exception, batch: Sequence[Item]) -> list[Sequence[Item]]:
        """Free what a failed batch has left behind. Gives the batches to try in its place."""
        traceback.clear_frames(error.__traceback__)  # they hold the failed attempt's tensors
        half, roomier = (len(batch) + 1) // 2, False
        if is_out_of_memory(error):
            roomier = self.make_room()
            gc.collect()
            torch.cuda.empty_cache()
            self.size = self.size if roomier or len(batch) == 1 else min(self.size, half)
        return [batch] if roomier else [batch[:half], batch[half:]] if len(batch) > 1 else []
