"""Many queries against ragged heads, by varlen FlashAttention: each KV head is a sequence with one KV head.

Its causal mask is aligned to a sequence's end, which is where the queries' own entries are.
"""

import importlib
import warnings
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from ...internals.pytorch import flash_on_cuda
from ...kv.entries import PLACE, Entries
from ...model.attention import AttentionParams
from ...model.cards import has_flash
from ...support.errors import attempt
from ..reference.causal import attend_causally

LARGEST_HEAD = 256
TOLERANCE = 0.05

Flash = Callable[[Tensor, Tensor, Tensor, Tensor, int, int, AttentionParams], Tensor]
"""Takes queries [Q, G, d], keys and values [E, 1, d], the sequences' starts in both [2, H + 1] and their longest."""


def _package(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, most_q: int, most_k: int, params: AttentionParams
) -> Tensor:
    window = {} if params.window is None else {"window_size": (params.window - 1, 0)}
    cap = {} if params.softcap is None else {"softcap": params.softcap}
    return importlib.import_module("flash_attn").flash_attn_varlen_func(
        q, k, v, *starts, most_q, most_k, softmax_scale=params.scaling, causal=True, **window, **cap
    )


def _built_in(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, most_q: int, most_k: int, params: AttentionParams
) -> Tensor:
    window = {} if params.window is None else {"window_size_left": params.window - 1, "window_size_right": 0}
    return flash_on_cuda(q, k, v, *starts, most_q, most_k, 0.0, True, False, scale=params.scaling, **window)


def find(queries: Tensor, entries: Entries, params: AttentionParams) -> Flash | None:
    """A FlashAttention that takes these arguments and has passed its first-use check, if there is one."""
    if not queries.is_cuda or queries.requires_grad or entries.bias is not None or params.sinks is not None:
        return None
    if params.window is not None and PLACE in entries.marks:  # its window counts entries, and not positions
        return None
    size = queries.shape[-1]
    shaped = not params.chunked and size == entries.values.shape[-1] and size % 8 == 0 and size <= LARGEST_HEAD
    half = has_flash(queries.device, queries.dtype) and queries.dtype == entries.keys.dtype == entries.values.dtype
    return _choose(queries, params) if shaped and half else None


def _choose(queries: Tensor, params: AttentionParams) -> Flash | None:
    _, group, count, size = queries.shape
    # One query takes another route through FlashAttention, so it has its own first-use check.
    shape, features = (2, group, 1 if count == 1 else 5, size), (params.window is not None, params.softcap is not None)
    return _first_that_works(queries.device, queries.dtype, shape, *features)


def attend(flash: Flash, queries: Tensor, entries: Entries, params: AttentionParams) -> Tensor:
    heads, _, count, _ = queries.shape
    starts = torch.tensor([range(0, (heads + 1) * count, count), entries.offsets], dtype=torch.int32)
    starts = starts.to(queries.device, non_blocking=True)  # a plain copy would wait for all queued work
    flat = queries.transpose(1, 2).flatten(0, 1).contiguous()
    keys, values = (part.contiguous()[:, None] for part in (entries.keys, entries.values))
    output = flash(flat, keys, values, starts, count, max(entries.lengths), params)
    return output.unflatten(0, (heads, count)).transpose(1, 2)


@cache
def _first_that_works(
    device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], windowed: bool, capped: bool
) -> Flash | None:
    candidates = {"the flash-attn package": _package} if find_spec("flash_attn") else {}
    if not capped:  # PyTorch's is built without the soft cap
        candidates["PyTorch's FlashAttention"] = _built_in
    params = AttentionParams(shape[-1] ** -0.5, 7 if windowed else None, 1.0 if capped else None)
    for name, flash in candidates.items():
        with attempt(ImportError, AttributeError, TypeError, RuntimeError, ArithmeticError) as outcome:
            _try(flash, device, dtype, shape, params)
            return flash
        warnings.warn(f"{name} failed its trial and is not used: {outcome.failure}", stacklevel=2)
    return None


@torch.no_grad()
def _try(
    flash: Flash, device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], params: AttentionParams
) -> None:
    """Raise unless it agrees with plain attention on two uneven heads."""
    draw, lengths = torch.Generator().manual_seed(0), (9, 300)
    sizes = shape, *[(sum(lengths), shape[3])] * 2
    queries, keys, values = (torch.randn(size, generator=draw).to(dtype).float() for size in sizes)
    entries = Entries(keys, values, lengths, 0)
    found = attend(flash, queries.to(device, dtype), entries.to(device, dtype), params).cpu()
    for ours, expected in zip(found, attend_causally(queries, entries, params), strict=True):
        if not (error := float((ours - expected).norm() / expected.norm())) <= TOLERANCE:
            raise ArithmeticError(f"its output is off by {error:.2g}")
