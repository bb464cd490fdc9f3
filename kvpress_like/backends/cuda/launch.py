"""Launching the kernels for one layer, and checking them against the reference."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from ...kv.bits import Bits
from ...kv.entries import PLACE, Entries
from ...kv.quantized import quantize
from ...model.attention import AttentionParams
from ...model.probe import LayerSpec
from ..reference.step import ReferenceAttention
from ..tails import Span, Tails
from .kernels import attend_shares, merge_shares
from .plan import NARROW_ROWS, CallShape, Planner

STAGE_BYTES = 2**15  # keys and values that a program loads at once, so that an H100's processor holds two programs
LATENT_HEADS = 32  # query heads in one launch on latents, whose queries and outputs are too wide to hold more
TOLERANCE = {torch.float32: 1e-2, torch.float16: 1e-2, torch.bfloat16: 5e-2}  # the reference's float32 may be TF32


def settings(spec: LayerSpec, tile_tokens: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the two kernels are compiled for."""
    block_dk, block_dv, block_m = (
        max(16, next_power_of_2(size)) for size in (spec.key_size, spec.value_size, tile_tokens * spec.group)
    )
    common = {
        "H": spec.n_heads,
        "G": spec.group,
        "DK": spec.key_size,
        "DV": spec.value_size,
        "DQ": spec.query_size,
        "WINDOW": spec.window or 0,
        "CHUNKED": spec.chunked,
        "SOFTCAP": float(spec.softcap or 0),
        "BLOCK_DK": block_dk,
        "BLOCK_DV": block_dv,
    }
    largest = max(block_dk, block_dv)
    # Exact float32 products get no tensor cores, and take registers in their place.
    fitting = STAGE_BYTES // (2 * largest * spec.dtype.itemsize) // (2 if spec.dtype == torch.float32 else 1)
    first = {
        "BLOCK_H": next_power_of_2(spec.n_heads),
        "BLOCK_M": block_m,
        "BLOCK_N": min(64, max(16, fitting)),
        "num_warps": 4 if block_m * largest <= 64 * 128 else 8,
        "num_stages": 3 if fitting >= 16 else 2,
    }
    # Few tokens have many parts each, and many tokens few.
    parts = max(16, min(64, 2**13 // block_dv)) if block_m == NARROW_ROWS else 16
    second = {"SINKS": spec.sinks is not None, "BLOCK_OWN": 16, "BLOCK_PARTS": parts, "num_warps": 4, "num_stages": 1}
    return common | first, common | second


class KernelAttention:
    """The `StepAttention` of one model call, for the layers on the planner's card."""

    def __init__(self, planner: Planner, shape: CallShape, plan: Tensor) -> None:
        self.planner, self.shape, self.plan = planner, shape, shape.sections(plan)

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The token ids, their positions, and those whose logits are wanted."""
        return self.plan.ids, self.plan.positions, self.plan.wanted if self.shape.tokens > 1 else None

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
        queries, keys, values = (part.transpose(0, 1) for part in (queries.flatten(0, 1), keys, values))
        return self.launch(layer, queries, keys, values, params).transpose(0, 1).unflatten(0, (keys.shape[1], -1))

    def launch(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
        """With tokens first: queries [T, H·G, d], and keys and values [T, H, d]. Gives [T, H·G, dv]."""
        spec, shape = self.planner.specs[layer], self.shape
        heads = spec.n_heads * spec.group
        expected = [(heads, spec.query_size), (spec.n_heads, spec.key_size), (spec.n_heads, spec.value_size)]
        if [part.shape for part in (queries, keys, values)] != [(shape.tokens, *sizes) for sizes in expected]:
            raise RuntimeError(f"{spec.name} attends with other shapes than it did when the model was probed")
        if not spec.holds_latents or heads <= LATENT_HEADS:
            return self._launch(layer, spec, queries, keys, values, params)
        outputs = []
        for some in (slice(first, first + LATENT_HEADS) for first in range(0, heads, LATENT_HEADS)):
            own = params if params.sinks is None else replace(params, sinks=params.sinks[some])
            narrow = replace(spec, group=len(range(heads)[some]))
            outputs.append(self._launch(layer, narrow, queries[:, some], keys, values, own))
        return torch.cat(outputs, 1)

    def _launch(
        self, layer: int, spec: LayerSpec, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        shape, plan, heads = self.shape, self.plan, queries.shape[1]
        queries, keys, values = (part.to(spec.dtype).contiguous() for part in (queries, keys, values))
        parts = queries.new_empty(shape.parts, spec.group, spec.value_size, dtype=torch.float32)
        totals = queries.new_empty(shape.parts, spec.group, dtype=torch.float32)
        outputs = queries.new_empty(shape.tokens, heads, spec.value_size)
        first, second = settings(spec, shape.tile_tokens)
        shared = plan.tiles, plan.tokens, parts, totals
        scalars = layer * self.planner.sources.width, float(params.scaling)
        sinks = queries if params.sinks is None else params.sinks
        # Triton launches on the current card, wherever the tensors are. In its interpreter there is none.
        with torch.cuda.device(spec.device if spec.device.type == "cuda" else -1):
            for key_bits, value_bits in ((0, 0), *shape.widths):
                widths = {"KEY_BITS": key_bits, "VALUE_BITS": value_bits}
                attend_shares[(len(plan.owners),)](queries, plan.owners, *shared, *scalars, **first, **widths)
            merge_shares[(shape.tokens, heads)](queries, keys, values, sinks, *shared, outputs, *scalars, **second)
        return outputs


def error_against_reference(planner: Planner, spans: Sequence[Span], shape: CallShape, draw: torch.Generator) -> float:
    """The largest relative error of a token's output on random inputs; infinite if the tails come to differ."""
    count = sum(len(span.tokens) for span in spans)
    ours = KernelAttention(planner, shape, planner.plan(spans, shape).to(planner.device))
    errors = []
    for layer, spec in enumerate(planner.specs):
        heads = spec.n_heads * spec.group
        sizes = (heads, spec.query_size), (spec.n_heads, spec.key_size), (spec.n_heads, spec.value_size)
        queries, keys, values = (_random(spec, draw, shape.tokens, *size) for size in sizes)
        queries = queries / (spec.scaling * spec.query_size**0.5)
        sinks = None if spec.sinks is None else _random(spec, draw, heads)
        params = AttentionParams(spec.scaling, spec.window, spec.softcap, sinks, spec.chunked)
        grouped = queries[:count].transpose(0, 1).unflatten(0, (spec.n_heads, -1))
        stores = [store[layer] for pool in {span.pool for span in spans} for store in (pool.keys, pool.values)]
        before = [store.clone() for store in stores]
        reference = ReferenceAttention(spans)(
            layer, grouped, keys[:count].transpose(0, 1), values[:count].transpose(0, 1), params
        )
        after = [store.clone() for store in stores]
        for store, old in zip(stores, before, strict=True):
            store.copy_(old)
        found = ours.launch(layer, queries, keys, values, params)[:count].flatten(1).float()
        expected = reference.permute(2, 0, 1, 3).flatten(1).float()
        error = ((found - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(math.inf).max()
        errors.append(float(error) if all(map(torch.equal, stores, after)) else math.inf)
    return max(errors)


def random_entries(spec: LayerSpec, lengths: Sequence[int], biased: bool, draw: torch.Generator) -> Entries:
    keys, values = (_random(spec, draw, sum(lengths), size) for size in (spec.key_size, spec.value_size))
    bias = _random(spec, draw, sum(lengths)).float() if biased else None
    marks = {}
    if biased and spec.window is not None:  # as a press leaves a window: every second position
        marks[PLACE] = torch.cat([torch.arange(max(lengths) - 2 * n, max(lengths), 2) for n in lengths]).to(keys.device)
    positions = torch.cat([torch.arange(n) for n in lengths]).to(keys.device)
    return Entries(keys, values, tuple(lengths), max(lengths), positions, bias, marks)


def _random(spec: LayerSpec, draw: torch.Generator, *size: int) -> Tensor:
    return torch.randn(size, generator=draw).to(spec.device, spec.dtype)


@torch.inference_mode()
def check(specs: Sequence[LayerSpec], bits: Bits | None = None) -> None:
    """Raise unless the kernels compile, and agree with the reference, for each kind of layer and each width of tile."""
    kinds = {(s.n_heads, s.group, s.key_size, s.value_size, s.window, s.softcap, s.sinks, s.dtype): s for s in specs}
    # So few programs that each loops over many blocks, and over more than one head.
    planner, draw = Planner(list(kinds.values()), 5, specs[0].device), torch.Generator().manual_seed(0)
    exact = [random_entries(s, [400 - 197 * h % 383 for h in range(s.n_heads)], True, draw) for s in planner.specs]
    layers, tails = [quantize(entries, bits) for entries in exact], Tails(planner.specs)
    tails.reserve({0: 8, 1: 8})
    span = Span(layers, *tails.places[1], 0, [0] * 3, layers[0].next_position, 1)
    steps = [(span, planner.tile_tokens[0] + 3), (replace(span, start=3, tokens=[0], position=span.position + 3), 1)]
    for step, tokens in steps:
        error = error_against_reference(planner, [step], planner.shape(tokens, 1, [step]), draw)
        if error > max(TOLERANCE[spec.dtype] for spec in specs):
            raise ArithmeticError(f"its output differs from PyTorch's by {error:.2g}")
