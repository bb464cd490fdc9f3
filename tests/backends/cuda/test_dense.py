"""Fused attention in parts, and its gradient, on a CPU's kernel and on a card's."""

from contextlib import nullcontext

import pytest
import torch

from kvpress_like.backends import attention
from kvpress_like.backends.cuda import dense
from kvpress_like.backends.reference import partial
from kvpress_like.backends.reference.causal import attend_causally
from kvpress_like.kv.entries import Entries
from kvpress_like.model.attention import AttentionParams

from .layouts import PRETENDING
from .pretend import pretend_cards

PLACES = [
    pytest.param("cpu", nullcontext, id="cpu"),
    pytest.param("cuda", pretend_cards, id="pretend", marks=PRETENDING),
    pytest.param("cuda", nullcontext, id="card", marks=pytest.mark.gpu),
]


@pytest.fixture(autouse=True)
def fresh_trials():
    dense._first_that_works.cache_clear()
    yield
    dense._first_that_works.cache_clear()


def drawn(*shapes):
    draw = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=draw).bfloat16().float() for shape in shapes]


def assert_near(found, expected, dtype):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.float().cpu() - theirs).norm() < (1e-4 if dtype == torch.float32 else 0.03) * theirs.norm()


@pytest.mark.parametrize(("device", "machine"), PLACES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("pressed", [False, True])
def test_the_gradient_in_two_parts_is_that_of_one_softmax(device, machine, dtype, pressed):
    *own, keys, values, bias, sinks = drawn((2, 3, 7, 16), (2, 7, 16), (2, 7, 16), (40, 16), (40, 16), 40, 6)
    past = Entries(
        keys, values, (13, 27) if pressed else (20, 20), 20, torch.arange(40).int(), bias if pressed else None
    )
    q, k, v = (part.requires_grad_() for part in own)
    output = attend_causally(q, past.extended(k, v, 40), AttentionParams(0.25, sinks=sinks if pressed else None))
    expected = output.detach(), *torch.autograd.grad(output.square().sum(), own)
    with machine():
        own = [part.detach().to(device, dtype).requires_grad_() for part in own]
        params = AttentionParams(0.25, sinks=sinks.to(device) if pressed else None)
        output = attention.attend_with_gradient(*own, past.to(torch.device(device), dtype), params)
        assert_near([output, *torch.autograd.grad(output.float().square().sum(), own)], expected, dtype)


@pytest.mark.parametrize(("device", "machine"), PLACES[1:])
@pytest.mark.parametrize(("dtype", "masked"), [(torch.bfloat16, False), (torch.float16, True), (torch.float32, False)])
def test_a_part_on_a_card_is_fused_and_right(device, machine, dtype, masked):
    q, k, v, mask = drawn((1, 2, 9, 16), (1, 2, 21, 16), (1, 2, 21, 16), (1, 2, 1, 21))
    mask[0, 1, 0, 5:] = partial.HIDDEN
    params = AttentionParams(0.25)
    expected = partial.attend(q, k, v, params, mask if masked else None)
    with machine():
        q, k, v = (part.to(device, dtype) for part in (q, k, v))
        kernel = dense.find(q, v, params, masked)
        assert kernel is (dense.dense_flash_on_cuda if dtype == torch.bfloat16 else dense._efficient)
        assert_near(attention.attend_part(q, k, v, params, mask.to(device) if masked else None), expected, dtype)


def test_a_kernel_that_fails_its_trial_is_not_used(monkeypatch):
    monkeypatch.setattr(dense, "efficient_on_cuda", lambda q, *_: (torch.zeros_like(q), q[..., 0]))
    with pytest.warns(UserWarning, match="memory-efficient attention failed its trial"):
        assert dense._first_that_works(torch.device("cpu"), torch.float32, (16, 16), False, False) is None
