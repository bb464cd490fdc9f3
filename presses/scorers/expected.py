"""Scores from the queries that are expected in the future."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from kvpress_like.compat import helpers
from kvpress_like.layer import Layer
from kvpress_like.press import Needs, ScorerPress
from kvpress_like.selection import protect
from kvpress_like.support.checks import check_int, check_number


def observed_moments(layer: Layer, n_sink: int) -> tuple[Tensor, Tensor]:
    """The mean [H, G, d] and covariance [H, G, d, d] of the queries before RoPE, the sinks' left out."""
    tokens = layer.tokens
    sinks = int((tokens.positions < layer.positions.min() + n_sink).sum())
    tokens = tokens[sinks:] if sinks < len(tokens) else tokens
    means, covariances = [], []
    for queries in tokens.queries:  # a KV head at a time, to bound the float32 copies
        plain = layer.site.rope.rotate(queries.float(), -tokens.places)
        means.append(plain.mean(1))
        centred = plain - means[-1][:, None]
        covariances.append(centred.mT @ centred / len(tokens))
    return torch.stack(means), torch.stack(covariances)


def in_future(layer: Layer, states: Tensor, count: int) -> Tensor:
    """R̄ applied to states [..., d]: their mean rotation over the next `count` positions."""
    return layer.site.rope.mean_rotation(states, torch.arange(count, device=states.device) + layer.next_position)


@dataclass
class ExpectedAttentionPress(ScorerPress):
    """Keeps what future queries would attend to, if they are Gaussian like the context's own. arXiv 2510.00636.

    The queries are expected at the next `n_future_positions` positions. Without `use_covariance` only their mean
    counts. With `use_vnorm` the score is the expected attention plus `epsilon`, times the value's norm. The first
    `n_sink` tokens rank highest.
    """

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
        """The mean [H, G, d] and covariance [H, G, d, d] of the queries before RoPE."""
        return observed_moments(layer, self.n_sink)

    def future_moments(self, layer: Layer) -> tuple[Tensor, Tensor | None]:
        """R̄μ and R̄ΣR̄ᵀ."""
        if helpers.overridden(self, ExpectedAttentionPress, "get_query_statistics", "apply_avg_rope"):
            return helpers.future_moments(self, layer)
        (mean, covariance), count = self.query_moments(layer), self.n_future_positions
        return in_future(layer, mean, count), in_future(layer, in_future(layer, covariance, count).mT, count)

    def score_layer(self, layer: Layer) -> Tensor:
        if layer.width <= self.n_sink:
            return torch.ones_like(layer.positions, dtype=torch.float32)
        (mean, covariance), scaling = self.future_moments(layer), layer.site.params.scaling
        keys, values = layer.keys[:, self.n_sink :].float(), layer.values[:, self.n_sink :].float()
        logits = mean.float() @ keys.mT * scaling
        if self.use_covariance and covariance is not None:
            for h, head in enumerate(keys):
                logits[h] += (head @ covariance[h].float() * head).sum(-1) * (scaling**2 / 2)
        scores = logits.softmax(-1).mean(1)
        if self.use_vnorm:
            scores = (scores + self.epsilon) * values.norm(dim=-1)
        return protect(scores, first=self.n_sink)

    def get_query_statistics(self, module: nn.Module, hidden_states: Tensor) -> tuple[Tensor, Tensor | None]:
        """kvpress's form of `future_moments`: [B, H·G, d] and [B, H·G, d, d]. An override is used."""
        return helpers.query_statistics(self, module, hidden_states)

    def apply_avg_rope(
        self, module: nn.Module, mu: Tensor, cov: Tensor | None, q_len: int
    ) -> tuple[Tensor, Tensor | None]:
        """kvpress's helper: R̄μ and R̄ΣR̄ᵀ for the positions from `q_len` on. An override is used."""
        return helpers.average_rope(module, mu, cov, q_len, self.n_future_positions)


@dataclass
class CapPress(ScorerPress):
    """Keeps the most distinctive values among those whose keys match the mean query. arXiv 2604.25975.

    The greater `tau`, the more the match counts; `epsilon` is added to each entry's weight. The mean query is averaged
    over the next `n_future_positions` positions. The first `n_sink` tokens rank highest.
    """

    tau: float = 5.0
    n_future_positions: int = 512
    n_sink: int = 4
    epsilon: float = 1e-6

    own_needs = Needs.LAYERS | Needs.QUERIES

    def validate(self) -> None:
        super().validate()
        check_number("tau", self.tau, 0, ends="[)")
        check_int("n_future_positions", self.n_future_positions, 1)
        check_int("n_sink", self.n_sink)
        check_number("epsilon", self.epsilon, 0, ends="[)")

    def score_layer(self, layer: Layer) -> Tensor:
        if layer.width <= self.n_sink:
            return torch.ones_like(layer.positions, dtype=torch.float32)
        queries = in_future(layer, observed_moments(layer, self.n_sink)[0], self.n_future_positions)
        heads = zip(queries, layer.keys[:, self.n_sink :], layer.values[:, self.n_sink :], strict=True)
        scores = [self._score_head(query, keys.float(), values.float()) for query, keys, values in heads]
        return protect(torch.stack(scores), first=self.n_sink)

    def _score_head(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """[N] from the mean queries [G, d], keys [N, d] and values [N, dv]."""
        cosines = (normalize(queries, dim=-1) @ normalize(keys, dim=-1).T).clamp(-1, 1)
        weights = (self.tau * (cosines - cosines.amax(1, keepdim=True))).exp()
        identity = torch.eye(values.shape[1], device=values.device, dtype=torch.float32)
        capacity = identity + (values.T * (weights + self.epsilon)[:, None]) @ values
        leverage = (torch.linalg.solve(capacity, values.T[None]) * values.T).sum(1)
        return (weights * leverage).mean(0)
