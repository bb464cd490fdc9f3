"""PyTorch's fused attention over heads of one length, in the form that also gives each softmax's denominator."""

import warnings
from functools import cache

import torch
from torch import Tensor

from ...internals.pytorch import dense_flash_on_cuda, efficient_on_cuda
from ...model.attention import AttentionParams
from ...model.cards import computes_in, has_flash, is_nvidia
from ...support.errors import attempt
from ..reference.partial import Kernel, attend, attend_in_two
from .varlen import LARGEST_HEAD, TOLERANCE

ALIGNMENT = 16  # elements. Each row of a mask must start at a multiple of this
LOWEST = -3e4  # hides an entry, and fits float16


def _efficient(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, scale: float) -> tuple[Tensor, ...]:
    if mask is not None:
        length = k.shape[2]
        wide = q.new_empty(*mask.shape[:3], length + -length % ALIGNMENT)
        mask = wide[..., :length].copy_(mask.clamp(min=LOWEST)).expand(*q.shape[:3], length)
    return efficient_on_cuda(q, k, v, causal, mask, scale)


def find(queries: Tensor, values: Tensor, params: AttentionParams, masked: bool) -> Kernel | None:
    """A kernel that takes such arguments and has passed its first-use check, if there is one."""
    sizes = queries.shape[-1], values.shape[-1]
    if not queries.is_cuda or params.softcap is not None or queries.element_size() > 4 or any(n % 8 for n in sizes):
        return None
    if not is_nvidia(queries.device) or not computes_in(queries.device, queries.dtype):
        return None
    return _first_that_works(queries.device, queries.dtype, sizes, masked, queries.requires_grad)


@cache
def _first_that_works(
    device: torch.device, dtype: torch.dtype, sizes: tuple[int, int], masked: bool, gradient: bool
) -> Kernel | None:
    candidates: dict[str, Kernel] = {"memory-efficient attention": _efficient}
    if not masked and has_flash(device, dtype) and sizes[0] == sizes[1] <= LARGEST_HEAD:
        candidates = {"FlashAttention": dense_flash_on_cuda, **candidates}
    for name, kernel in candidates.items():
        with attempt(AttributeError, TypeError, RuntimeError, ArithmeticError) as outcome:
            found = _example(kernel, device, dtype, sizes, masked, gradient)
            expected = _example(None, torch.device("cpu"), dtype, sizes, masked, gradient)
            for ours, theirs in zip(found, expected, strict=True):
                if not (error := float((ours - theirs).norm() / theirs.norm())) <= TOLERANCE:
                    raise ArithmeticError(f"its result is off by {error:.2g}")
            return kernel
        warnings.warn(f"PyTorch's {name} failed its trial and is not used: {outcome.failure}", stacklevel=2)
    return None


@torch.inference_mode(False)
def _example(
    kernel: Kernel | None,
    device: torch.device,
    dtype: torch.dtype,
    sizes: tuple[int, int],
    masked: bool,
    gradient: bool,
) -> list[Tensor]:
    """What a kernel makes of fixed random numbers. Without one, what plain attention does."""
    draw, params, past, count = torch.Generator().manual_seed(0), AttentionParams(sizes[0] ** -0.5), 77, 5
    shapes = (1, 2, count, sizes[0]), *((1, 2, past + count, size) for size in sizes), (1, 2, 1, past + count)
    q, k, v, bias = (torch.randn(shape, generator=draw).to(dtype).float().to(device) for shape in shapes)
    q, k, v = (part.to(torch.float32 if kernel is None else dtype).requires_grad_(gradient) for part in (q, k, v))
    mask = bias if masked else None
    if not gradient:
        parts = attend(q, k, v, params, mask) if kernel is None else kernel(q, k, v, False, mask, params.scaling)
        return [part.float().cpu() for part in parts]
    with torch.enable_grad():
        if kernel is None:
            future = torch.full((count, past + count), -torch.inf).triu(past + 1)
            output = attend(q, k, v, params, future + bias * (torch.arange(past + count) < past) * masked)[0]
        else:
            before = k[:, :, :past], v[:, :, :past], None if mask is None else mask[..., :past]
            own = q[0, :, None], k[0, :, past:], v[0, :, past:]
            output = attend_in_two(kernel, own, before, params.scaling, None)
        return [part.float().cpu() for part in torch.autograd.grad(output.float().square().sum(), (q, k, v))]
