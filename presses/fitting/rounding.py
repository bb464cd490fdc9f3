"""Rounding keys while they are fitted, so that biases and values can make up for it."""

from dataclasses import replace

import torch
from torch import Tensor

from kvpress_like.kv.codes import Codes, _pack, _round, head_numbers, rotation
from kvpress_like.kv.quantized import QuantizedEntries, quantize
from kvpress_like.prefill import Prefill

from .heads import Heads

COARSE = 5  # keys in more bits are so close that fitting to their rounding gains nothing


def coarse_bits(prefill: Prefill) -> int | None:
    """The width in which keys will be stored, if it is worth fitting to."""
    return prefill.bits[0] if prefill.bits is not None and prefill.bits[0] <= COARSE else None


def key_means(prefill: Prefill, layer: int) -> Tensor:
    """[H, d], the means about which a layer's keys will be rounded. They have to be known before the keys are."""
    spec, entries = prefill.runner.specs[layer], prefill.layers[layer]
    if (codes := _earlier(prefill, layer)) is not None:
        return codes.keys.anchors[:, 0]
    means = [
        head[1:].sum(0, dtype=torch.float32) / max(1, len(head) - 1) for head in entries.keys.split(entries.lengths)
    ]
    return torch.stack(means).to(spec.dtype)


def rounded(heads: Heads, means: Tensor, bits: int) -> Heads:
    """With the new keys as they will be stored. Rounding them again changes nothing."""
    centre, turn = means.float()[:, None], rotation(means.shape[1], bits, means.device)
    levels, scales = _round(((heads.keys - centre) @ turn).flatten(0, 1), bits)
    keys = (levels.float() * scales[:, None]).view_as(heads.keys) @ turn + centre
    moves = heads.new.clone()
    moves[:, 0] = False  # if it is new, it is the head's first entry, which is stored exactly
    return replace(heads, keys=keys.where(moves[..., None], heads.keys))


def with_key_codes(fitted: Prefill, means: dict[int, Tensor]) -> Prefill:
    """With the codes of its rounded keys, which storing the context then keeps."""
    runner, codes, layers = fitted.runner, dict(fitted.codes), {}
    for i, mean in means.items():
        entries, earlier = runner.stored(i, fitted.layers[i]), _earlier(fitted, i)
        stored = quantize(entries, fitted.bits, earlier)
        assert isinstance(stored, QuantizedEntries)
        if earlier is None:
            bits, centred = stored.keys.bits, entries.keys.float() - mean[head_numbers(entries.lengths, mean.device)]
            levels, scales = _round(centred @ rotation(mean.shape[1], bits, mean.device), bits)
            anchors = torch.stack([mean, stored.keys.anchors[:, 1]], 1)
            stored = replace(stored, keys=Codes(bits, _pack(levels, bits), scales, anchors))
        codes[runner.specs[i].index] = stored
        layers[i] = replace(entries, keys=stored.keys.decoded(entries.lengths))
    return replace(fitted.with_layers(layers), codes=codes)


def _earlier(prefill: Prefill, layer: int) -> QuantizedEntries | None:
    codes = prefill.codes.get(prefill.runner.specs[layer].index)
    usable = isinstance(codes, QuantizedEntries) and len(codes.keys) and codes.keys.bits == coarse_bits(prefill)
    return codes if usable else None  # type: ignore[return-value]
