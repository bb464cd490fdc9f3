"""The attention of many tokens of one sequence: a prefill, a chunk, a replay, or a call that a press follows."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import create_causal_mask

from ..internals.transformers import attention_name
from ..kv.entries import Entries
from ..kv.quantized import StoredEntries
from ..model.attention import AttentionParams, Call, attention_function
from ..model.layers.latent import ABSORBED_TOKENS
from ..model.runner import Runner
from .base import Backend
from .cuda import dense, varlen
from .reference import partial
from .reference.causal import attend_causally
from .reference.two_way import attend_both_ways


def attend_text(
    backend: Backend, layer: int, call: Call, queries: Tensor, entries: Entries, position: int, whole: bool
) -> Tensor:
    """`attend` for a layer of the model, by the fastest kernel that suits it.

    The tokens start at the original `position`. `whole` says that they are all of the call's, and follow no others.
    """
    runner, output = backend.runner, None
    params = runner.params(layer, call)
    if (expansion := runner.expansions.get(layer)) is not None:
        if not whole and queries.shape[2] <= ABSORBED_TOKENS:
            return expansion.absorbed(queries, lambda absorbed: attend(absorbed, entries, params))
        entries = Entries.whole(*call.tensors()[1:], entries.next_position) if whole else expansion.entries(entries)
    if not whole or attention_name(runner.config) == "sdpa":  # any other is the user's choice for the prefill
        output = backend.own_attention(queries, entries, params)
    if output is None and whole:
        output = _by_the_model(runner, layer, call)
    output = attend(queries, entries, params) if output is None else output
    if (images := call.images) is not None and images.two_way:
        output = attend_both_ways(output, queries, entries, params, position, images.spans)
    return output


def attend_differentiably(runner: Runner, layer: int, call: Call, past: Entries, position: int) -> Tensor | None:
    """For a replay that a backward pass follows. None where `attend_text` serves."""
    if layer in runner.expansions:
        return None
    (queries, keys, values), parts = call.tensors(), (past.keys, past.values, past.bias)
    if torch.is_grad_enabled() and any(isinstance(part, Tensor) and part.requires_grad for part in parts):
        # The fused kernels give a bias and their log-sums no gradient. They stand aside for these queries.
        entries = runner.computed(past).extended(keys, values, position)
        return attend_causally(queries.clone().requires_grad_(), entries, runner.params(layer, call))
    if not queries.requires_grad or call.images is not None:
        return None
    with _saving_narrow(wide := runner.computed(past), past):
        return attend_with_gradient(queries, keys, values, wide, runner.params(layer, call))


def attend(queries: Tensor, entries: Entries, params: AttentionParams) -> Tensor:
    """Causal attention of queries [H, G, T, d], whose own T entries end each head. Gives [H, G, T, dv]."""
    if flash := varlen.find(queries, entries, params):
        return varlen.attend(flash, queries, entries, params)
    return attend_causally(queries, entries, params, attend_part)


def attend_part(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    params: AttentionParams,
    mask: Tensor | None = None,
    causal: bool = False,
) -> partial.Part:
    """`partial.attend`, fused on a card too. There the mask is rounded to the queries' dtype."""
    if queries.shape[-1] == keys.shape[-1] and (kernel := dense.find(queries, values, params, mask is not None)):
        return kernel(queries, keys, values, causal, mask, params.scaling)
    return partial.attend(queries, keys, values, params, mask, causal)


def attend_with_gradient(
    queries: Tensor, keys: Tensor, values: Tensor, past: Entries, params: AttentionParams
) -> Tensor | None:
    """`attend` for tokens that follow `past`, keeping no copy of it for the backward pass. None if no kernel can."""
    if params.window is not None or not all(past.lengths) or past.keys.dtype != queries.dtype:
        return None
    kernel = partial.cpu_kernel(queries, values, params) or dense.find(queries, values, params, past.bias is not None)
    if kernel is None:
        return None
    if any(part is not None and part.is_inference() for part in (past.keys, past.values, past.bias)):
        past = past.map(torch.clone)  # compaction makes them in inference mode, and a backward pass cannot save those
    outputs = []
    for heads, *block in past.blocks:
        sinks = None if params.sinks is None else params.sinks.view(len(queries), -1, 1)[heads]
        own = queries[heads], keys[heads], values[heads]
        outputs.append(partial.attend_in_two(kernel, own, block, params.scaling, sinks))
    return torch.cat(outputs)


def _by_the_model(runner: Runner, layer: int, call: Call) -> Tensor | None:
    """The attention of a text to itself by the model's `attn_implementation`, or None where that cannot do it."""
    spec = runner.info.specs[layer]
    block = runner.model.get_submodule(spec.name)
    config = getattr(block, "config", runner.config)
    name = attention_name(config)
    windowed = spec.window is not None and call.query.shape[2] > spec.window  # it would need an N×N mask
    unequal = "flash" in name and call.key.shape[3] != call.value.shape[3]
    if windowed or unequal or (name == "sdpa" and (spec.softcap is not None or spec.sinks is not None)):
        return None
    # Flash attention reads its own name from the block's config, so it gets the original block.
    mask, block = (
        create_causal_mask(config, call.query[:, 0], None, None),
        block if "flash" in name else call.module,
    )
    output = replace(call, module=block, mask=mask).run(attention_function(block, name))[0]
    return output[0].transpose(0, 1).unflatten(0, (spec.n_heads, -1))


def _saving_narrow(wide: Entries, narrow: StoredEntries) -> AbstractContextManager[Any]:
    """Have a backward pass widen these entries again, so that it does not keep a float32 copy of the whole cache."""
    if wide is narrow or not isinstance(narrow, Entries):
        return nullcontext()
    origins = {getattr(wide, name).untyped_storage().data_ptr(): getattr(narrow, name) for name in ("keys", "values")}

    def pack(saved: Tensor) -> tuple[Tensor, torch.dtype]:
        origin = origins.get(saved.untyped_storage().data_ptr())
        if origin is None or origin.storage_offset() or not origin.is_contiguous():
            return saved.detach(), saved.dtype
        return origin.as_strided(saved.shape, saved.stride(), saved.storage_offset()), saved.dtype

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1]))
