import sys
import types
from importlib.machinery import ModuleSpec
from itertools import pairwise

import pytest
import torch

from kvpress_like.backends import attention
from kvpress_like.backends.cuda import varlen
from kvpress_like.backends.reference.causal import attend_causally
from kvpress_like.kv.entries import Entries
from kvpress_like.model.attention import AttentionParams

FORMS = [AttentionParams(0.3), AttentionParams(0.3, window=6), AttentionParams(0.3, softcap=1.5)]


def stand_in(q, k, v, cu_q, cu_k, max_q, max_k, softmax_scale, causal, window_size=(-1, -1), softcap=0.0):
    """What `flash_attn_varlen_func` computes."""
    assert causal
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert all(part.is_contiguous() for part in (q, k, v, cu_q, cu_k))
    assert (max_q, max_k) == (cu_q.diff().max(), cu_k.diff().max())
    outputs = []
    for (a, b), (c, d) in zip(pairwise(cu_q), pairwise(cu_k), strict=True):
        scores = torch.einsum("qhd,kd->hqk", q[a:b], k[c:d, 0]) * softmax_scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        aligned, keys = torch.arange(b - a)[:, None] + (d - c) - (b - a), torch.arange(d - c)
        seen = (keys <= aligned) & ((keys >= aligned - window_size[0]) | (window_size[0] < 0))
        outputs.append(torch.einsum("hqk,kd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), v[c:d, 0]))
    return torch.cat(outputs)


@pytest.fixture(autouse=True)
def fresh_trials():
    varlen._first_that_works.cache_clear()
    yield
    varlen._first_that_works.cache_clear()


@pytest.fixture
def package(monkeypatch):
    module = types.ModuleType("flash_attn")
    module.__spec__, module.flash_attn_varlen_func = ModuleSpec("flash_attn", None), stand_in
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    return module


@pytest.fixture
def built_in(monkeypatch):
    """Behind the real operator, so that a call must fit its schema."""

    def forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, **window):
        sizes = window.get("window_size_left", -1), window.get("window_size_right", -1)
        return stand_in(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, sizes), *[torch.empty(0)] * 4

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        yield


def inputs(count, lengths=(40, 11, 23), size=16):
    draw = torch.Generator().manual_seed(1)
    keys, values = torch.randn(2, sum(lengths), size, generator=draw)
    return torch.randn(len(lengths), 2, count, size, generator=draw), Entries(keys, values, lengths, 0)


def assert_like_plain(params, count):
    queries, entries = inputs(count)
    torch.testing.assert_close(
        varlen.attend(varlen._choose(queries, params), queries, entries, params),
        attend_causally(queries, entries, params),
    )


@pytest.mark.parametrize("count", [1, 9])
@pytest.mark.parametrize("params", FORMS)
def test_the_package_gets_its_layout(package, params, count):
    assert_like_plain(params, count)
    assert varlen._choose(inputs(count)[0], params) is varlen._package


@pytest.mark.parametrize("params", FORMS[:2])
def test_pytorchs_own_serves_without_the_package(built_in, monkeypatch, params):
    monkeypatch.setattr(varlen, "find_spec", lambda name: None)
    assert_like_plain(params, 9)
    assert varlen._choose(inputs(9)[0], FORMS[2]) is None


def test_a_package_that_ignores_the_window_is_dropped_with_a_warning(package, built_in):
    package.flash_attn_varlen_func = lambda *args, window_size, **kwargs: stand_in(*args, **kwargs)
    with pytest.warns(UserWarning, match="flash-attn package failed its trial.*off by"):
        assert_like_plain(FORMS[1], 9)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*failed its trial")
@pytest.mark.parametrize("count", [1, 200])
@pytest.mark.parametrize("params", [AttentionParams(0.1), AttentionParams(0.1, window=100)])
def test_flash_attention_matches_the_plain_path(params, count):
    queries, entries = inputs(count, (4000, 200, 1234), 128)
    on_card = queries.to("cuda", torch.bfloat16), entries.to(torch.device("cuda"), torch.bfloat16), params
    assert varlen.find(*on_card)
    found, expected = attention.attend(*on_card).float().cpu(), attend_causally(queries, entries, params)
    assert (found - expected).norm() < 0.02 * expected.norm()
