"""The kernels run on a card where there is one, and otherwise in Triton's interpreter (see tests/conftest.py)."""

import contextlib

import pytest
import torch

pytest.importorskip("triton")

from kvpress_like.model.layers.probe import LayerSpec
from kvpress_like.model.layers.rope import RopeLayout

ON_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_CARD else "cpu")


def spec(n_heads=2, group=2, key_size=16, value_size=16, window=None, softcap=None, sinks=None, dtype=torch.float32):
    sizes = n_heads, group, key_size, value_size
    return LayerSpec(0, "attention", *sizes, key_size**-0.5, window, softcap, sinks, RopeLayout(), DEVICE, dtype)


class Rerun:
    """Stands in for CUDA's graphs: a replay does the captured work again, into the same tensor."""

    def __init__(self):
        self.captures = 0

    def turn(self):
        return contextlib.nullcontext()

    def capture(self, work):
        self.captures += 1
        output = work()
        return lambda: output.copy_(work()), output
