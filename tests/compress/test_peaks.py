"""The peaks that a result reports, against the bytes of the tensors that were really alive."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kvpress_like as kv

from ..tiny import TEXT, tiny_model, tiny_pipeline


class Alive(TorchDispatchMode):
    """Counts the storages that operators make."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.most = {}, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {one.untyped_storage()._cdata for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)}
        for storage in (one.untyped_storage() for one in tree_leaves(result) if isinstance(one, torch.Tensor)):
            if storage._cdata not in given and storage._cdata not in self.sizes:
                self.sizes[storage._cdata] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self.freed, storage._cdata)
        self.most = max(self.most, self.now)
        return result

    def freed(self, key):
        self.now -= self.sizes.pop(key)


@pytest.fixture(scope="module")
def wide():
    return tiny_pipeline(tiny_model(num_hidden_layers=8, head_dim=64, max_position_embeddings=8192))


def measured(pipe, text, **options):
    with Alive() as alive:
        context = pipe.compress(text, **options)
    return alive.most, context.compression


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"press": kv.SnapKVPress(0.75), "bits": 4},
        {"press": kv.SnapKVPress(0.75), "prefill_chunk_size": 256},
        {"press": kv.KVzipPress(0.75)},
        {"max_cache_bytes": "600kB"},
    ],
    ids=repr,
)
def test_the_reported_peak_is_within_a_factor_of_two(wide, options):
    most, told = measured(wide, TEXT * 6, **options)
    assert 0.5 < max(told["prefill_peak_bytes"], told["press_peak_bytes"]) / most < 2
    assert bool(told["press_peak_bytes"]) == bool(options)


def test_a_fits_workspace_does_not_grow_with_the_text(wide):
    (short, first), (long, second) = (measured(wide, TEXT * n, ratio=0.9) for n in (4, 12))
    assert long - short < 1.5 * (second["full_bytes"] - first["full_bytes"])
