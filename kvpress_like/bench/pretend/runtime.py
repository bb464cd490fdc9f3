"""`torch.cuda`, generators and fused attention, as a machine with two cards has them."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from transformers.integrations import moe
from transformers.utils import import_utils

from ...internals.pytorch import cpu_kernels
from .attention import KERNELS
from .cards import Cards

CARD = SimpleNamespace(name="Pretend", major=9, minor=0, multi_processor_count=1, total_memory=80 * 2**30)
CARD.memory_clock_rate, CARD.memory_bus_width = 2619000, 5120
ANSWERS = {
    "is_available": True,
    "device_count": 2,
    "get_device_properties": CARD,
    "get_device_name": CARD.name,
    "mem_get_info": (CARD.total_memory, CARD.total_memory),
    "memory_reserved": 0,
    "memory_allocated": 0,
    "is_current_stream_capturing": False,
    "empty_cache": None,
    "manual_seed_all": None,
}


@contextmanager
def runtime(cards: Cards) -> Iterator[None]:
    class Generator(torch.Generator):
        def __new__(cls, device: Any = "cpu") -> Any:
            self: Any = super().__new__(cls)
            self.card = cards.named(device)
            return self

    functions: dict[str, Any] = {name: lambda *_, answer=answer: answer for name, answer in ANSWERS.items()}
    functions |= {"device": cards.selected, "current_device": lambda: cards.current}
    functions["get_device_capability"] = lambda device=None: cards.capabilities.get(
        cards.named("cuda" if device is None else device).index, (CARD.major, CARD.minor)
    )
    with (
        asked_afresh(),
        mock.patch.multiple(torch.cuda, synchronize=lambda *_: cards.wait(), **functions),
        mock.patch.object(torch.accelerator, "synchronize", lambda *_: cards.wait()),
        mock.patch.object(torch, "Generator", Generator),
        cpu_kernels(KERNELS),
    ):
        yield


@contextmanager
def asked_afresh() -> Iterator[None]:
    """Transformers remembers what it has found out about the machine, which must not cross the block's edges."""
    names = vars(import_utils) | vars(moe)
    checks = [one for name, one in names.items() if "cuda" in name and hasattr(one, "cache_clear")]
    try:
        for check in checks:
            check.cache_clear()
        yield
    finally:
        for check in checks:
            check.cache_clear()
