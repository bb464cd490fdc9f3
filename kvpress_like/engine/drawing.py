"""Drawing tokens at random, so that a sequence's draws depend on its seed and on none of its batch mates."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..support.transfer import beside
from .params import SamplingParams

NOISE_BITS = 24


def draw(scores: Tensor, params: Sequence[SamplingParams], streams: Sequence[str]) -> Tensor:
    """Temperature, top-k, top-p and min-p, in Transformers' order and sense. Each of the `streams` seeds a row."""
    size = scores.shape[1]
    settings = np.array([(max(one.temperature, 1e-30), 1 - one.top_p, one.min_p) for one in params], np.float32)
    temperature, tail, min_p = beside(scores, settings.T[..., None])
    scores = ((scores - scores.amax(1, keepdim=True)) / temperature).nan_to_num(neginf=-torch.inf)
    if (top_k := np.array([[min(one.top_k, size)] for one in params])).any():
        best = torch.nn.functional.pad(scores.topk(int(top_k.max())).values, (1, 0), value=-torch.inf)
        scores = scores.masked_fill(scores < best.gather(1, beside(scores, top_k)), -torch.inf)
    if any(one.top_p < 1 for one in params):
        ascending, order = scores.sort()
        dropped = (ascending.softmax(-1).cumsum(-1) <= tail) & (tail > 0)
        dropped[:, -1] = False
        scores = scores.masked_fill(dropped.scatter(1, order, dropped), -torch.inf)
    if any(one.min_p for one in params):
        scores = scores.masked_fill(scores.exp() < min_p, -torch.inf)
    # The Gumbel maximum, with noise that depends only on the seed and the token's number. Unlike inverting the
    # cumulative distribution, it hardly ever turns on the rounding differences between one batch and another.
    seeds = [random.Random(stream).getrandbits(63) for stream in streams]
    bits = (_twister if scores.is_cpu else _hashed)(seeds, scores) & (2**NOISE_BITS - 1)
    return (scores - (bits.float() / 2**NOISE_BITS).clamp_(min=1e-20).log_().neg_().log_()).argmax(-1)


def _twister(seeds: Sequence[int], scores: Tensor) -> Tensor:
    """Random bits for each score: the stream that PyTorch's CPU generator gives for each seed."""
    streams = (np.random.RandomState(seed % 2**32) for seed in seeds)
    return beside(scores, np.stack([one.randint(2**32, size=scores.shape[1], dtype=np.int64) for one in streams]))


def _hashed(seeds: Sequence[int], scores: Tensor) -> Tensor:
    """SplitMix64 of each seed and token id, since a GPU would need a launch for each sequence's own generator."""
    ids = torch.arange(scores.shape[1], device=scores.device)
    x = beside(scores, np.array(seeds)[:, None]) + ids * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * factor
    return x >> (64 - NOISE_BITS)
