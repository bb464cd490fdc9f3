"""Scores from the attention that future queries are expected to pay."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvpress_like.checks import check_int, check_number
from kvpress_like.layer import Layer
from kvpress_like.press import Needs, ScorerPress
from kvpress_like.selection import protect


@dataclass
class ExpectedAttentionPress(ScorerPress):
    """Keeps what future queries would attend to, if they are Gaussian like the context's own. arXiv 2510.00636."""

    n_future_positions: int = 512
    n_sink: int = 4
    use_covariance: bool = True
    use_vnorm: bool = True
    epsilon: float = 0.0

    own_needs = Needs.LAYERS | Needs.QUERIES

    def validate(self) -> None:
        super().validate()
        check_int("n_future_positions", self.n_future_positions, 1)
        check_int("n_sink", self.n_sink)
        check_number("epsilon", self.epsilon, 0)

    def query_moments(self, layer: Layer) -> tuple[Tensor, Tensor]:
        """The mean [H, G, d] and covariance [H, G, d, d] of the queries before RoPE, the sinks' left out."""
        tokens = layer.tokens[layer.tokens.positions >= self.n_sink] if self.n_sink else layer.tokens
        means, covariances = [], []
        for queries in tokens.queries:  # a KV head at a time, to bound the float32 copies
            plain = layer.site.rope.rotate(queries.float(), -tokens.places)
            means.append(plain.mean(1))
            centred = plain - means[-1][:, None]
            covariances.append(centred.mT @ centred / len(tokens))
        return torch.stack(means), torch.stack(covariances)

    def score_layer(self, layer: Layer) -> Tensor:
        if layer.width <= self.n_sink:
            return protect(layer.positions[:, :0].float(), first=layer.width)
        mean, covariance = self.query_moments(layer)
        rope, scaling = layer.site.rope, layer.site.form.scaling
        future = torch.arange(self.n_future_positions, device=mean.device) + layer.next_position
        keys, values = layer.keys[:, self.n_sink :].float(), layer.values[:, self.n_sink :].float()
        logits = rope.mean_rotation(mean, future) @ keys.mT * scaling
        if self.use_covariance:
            covariance = rope.mean_rotation(rope.mean_rotation(covariance, future).mT, future)
            for h, head in enumerate(keys):
                logits[h] += (head @ covariance[h] * head).sum(-1) * (scaling**2 / 2)
        scores = logits.softmax(-1).mean(1)
        if self.use_vnorm:
            scores = (scores + self.epsilon) * values.norm(dim=-1)
        return protect(scores, first=self.n_sink)
