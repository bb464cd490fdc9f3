"""Compactor (arXiv 2507.08143), and the two scores that it blends."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvpress_like.backends.reference.partial import BLOCK_ELEMENTS
from kvpress_like.layer import Layer
from kvpress_like.press import Needs, ScorerPress
from kvpress_like.support.checks import check_int, check_number

from .attention import smooth

RIDGE = 0.01


def standardised(scores: Tensor) -> Tensor:
    """With one mean and one deviation over all heads."""
    return (scores - scores.mean()) / (scores.std().clamp(min=1e-6) if scores.numel() > 1 else 1)


def chunked_attention(queries: Tensor, keys: Tensor, size: int) -> Tensor:
    """[N] from queries [G, N, d] and keys [N, d]: the unscaled, unmasked attention that each key gets in its chunk.

    As in kvpress, the zeros that fill the last chunk take part, both as keys and as queries.
    """
    whole, rows = len(keys) // size * size, max(1, BLOCK_ELEMENTS[keys.is_cpu] // (len(queries) * size))
    cuts = [*range(0, whole, max(1, rows // size) * size), whole, len(keys)]
    received = []
    for start, stop in pairwise(dict.fromkeys(cuts)):  # as many chunks at once as fit in a block
        width = min(size, stop - start)
        q, k = (part[..., start:stop, :].float().unflatten(-2, (-1, width)) for part in (queries, keys))
        filler = k.new_tensor(size - width)
        total = filler / size
        for block in q.split(rows, 2):
            logits = block @ k.mT
            total = total + (logits - logits.logsumexp(-1, keepdim=True).logaddexp(filler.log())).exp().sum(2).mean(0)
        received.append(total.flatten())
    return torch.cat(received)


@dataclass
class LeverageScorePress(ScorerPress):
    """Keeps the outliers among the keys before RoPE, by their leverage in a random sketch. arXiv 2507.08143.

    The sketch projects the keys to `sketch_dimension` dimensions.
    """

    sketch_dimension: int = 48

    def validate(self) -> None:
        super().validate()
        check_int("sketch_dimension", self.sketch_dimension, 1)

    def score_layer(self, layer: Layer) -> Tensor:
        keys, size = layer.plain_keys().float(), self.sketch_dimension
        sketch = torch.randn(
            len(keys), keys.shape[2], size, generator=layer.generator(), device=keys.device, dtype=torch.float32
        )
        rows = (keys - keys.mean(1, keepdim=True)) @ sketch / size**0.5
        # The eigenbasis always takes the ridge, where a Cholesky factor can fail and need a larger one.
        eigenvalues, basis = torch.linalg.eigh((rows.mT @ rows).cpu().double())
        whitening = basis * (eigenvalues.clamp(min=0) + RIDGE).rsqrt()[:, None]
        return standardised((rows @ whitening.to(rows)).square().sum(-1))


@dataclass
class NonCausalAttnPress(ScorerPress):
    """Keeps what the tokens of the same chunk attend to, with no causal mask. arXiv 2507.08143.

    A chunk has `chunk_size` tokens.
    """

    chunk_size: int = 256

    own_needs = Needs.LAYERS | Needs.QUERIES

    def validate(self) -> None:
        super().validate()
        check_int("chunk_size", self.chunk_size, 1)

    @property
    def chunkable(self) -> bool:
        return False  # it needs every entry's own query

    def score_layer(self, layer: Layer) -> Tensor:
        tokens, size = layer.tokens, self.chunk_size
        if layer.positions.min() < tokens.positions[0]:
            raise ValueError("non-causal attention needs every entry's query, so it runs only on a whole prefill")
        own = torch.searchsorted(tokens.positions, layer.positions.contiguous())
        heads = zip(tokens.queries, own, layer.keys, strict=True)
        received = torch.stack([chunked_attention(queries[:, index], keys, size) for queries, index, keys in heads])
        return standardised(smooth(received * layer.values.float().norm(dim=-1), 3))


@dataclass
class CompactorPress(ScorerPress):
    """Blends key leverage with non-causal attention, and keeps both ends of the context. arXiv 2507.08143.

    The ends are the first `sink_size_start` and the last `sink_size_end` tokens. `blending` is the weight of the
    leverage; None means the compression ratio. `chunk_size` is NonCausalAttnPress's, and `sketch_dimension`
    LeverageScorePress's.
    """

    sink_size_start: int = 8
    sink_size_end: int = 4
    chunk_size: int = 256
    sketch_dimension: int = 48
    blending: float | None = None

    own_needs = Needs.LAYERS | Needs.QUERIES
    score_reads_ratio = True

    def validate(self) -> None:
        super().validate()
        check_int("sink_size_start", self.sink_size_start)
        check_int("sink_size_end", self.sink_size_end)
        check_int("chunk_size", self.chunk_size, 1)
        check_int("sketch_dimension", self.sketch_dimension, 1)
        if self.blending is not None:
            check_number("blending", self.blending, ends="()")

    @property
    def chunkable(self) -> bool:
        return False

    def score_layer(self, layer: Layer) -> Tensor:
        start, stop = self.sink_size_start, layer.width - self.sink_size_end
        if start >= stop:
            return torch.ones_like(layer.positions, dtype=torch.float32)
        middle = layer.part(start, stop)
        scores = NonCausalAttnPress(chunk_size=self.chunk_size).scores(middle)
        if blend := self.compression_ratio if self.blending is None else self.blending:
            scores = scores + blend * LeverageScorePress(sketch_dimension=self.sketch_dimension).scores(middle)
        return pad(scores, (start, self.sink_size_end), value=float(scores.max()))
