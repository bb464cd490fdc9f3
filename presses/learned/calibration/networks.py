"""Recipes that fit a network for each layer to the scores of a replay."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy, mse_loss

from kvpress_like.layer import Layer
from kvpress_like.prefill import Prefill
from kvpress_like.selection import N_SINKS

from ..artefact import Artefact
from ..fastkvzip import Gate
from ..kvzap import predictor
from ..passages import Recipe, importance
from ..shape import Shape

SAMPLE_BYTES = 2**33  # of hidden states, over all layers; beyond this, tokens are sampled
WIDTH, EPOCHS, BATCH = 512, 15, 512
SMALLEST_SCORE = 1e-8


class Samples(Recipe):
    """Pairs of a hidden state and its scores. Recipes of one run share the hidden states."""

    replays = True
    plus: bool

    def __init__(self, press: Any, shape: Shape, n_tokens: int) -> None:
        super().__init__(press, shape, n_tokens)
        self.share = min(1.0, SAMPLE_BYTES / max(1, 2 * n_tokens * len(shape.pressed) * shape.hidden_size))
        self.inputs: dict[int, list[Tensor]] = {layer: [] for layer in shape.pressed}
        self.targets: dict[int, list[Tensor]] = {layer: [] for layer in shape.pressed}

    def rows(self, length: int) -> Tensor:
        """Evenly spaced tokens, and the sinks, which are few and unlike all others."""
        spaced = (
            torch.linspace(N_SINKS, length - 1, max(1, int((length - N_SINKS) * self.share)), dtype=torch.float32)
            .round()
            .long()
        )
        return torch.cat([torch.arange(N_SINKS), spaced])

    def see_layer(self, layer: Layer) -> None:
        hidden = layer.tokens.hidden
        sample = layer.memo.get(Samples, lambda: hidden[self.rows(len(hidden))].to("cpu", torch.bfloat16))
        self.inputs[layer.site.index].append(sample)

    def see_passage(self, prefill: Prefill) -> None:
        for layer, scores in importance(prefill, self.plus).items():
            targets = scores.T[self.rows(scores.shape[1])]
            # KVzip+ gives a sink next to nothing, as its value is nearly zero, and KVzapPress protects no entry.
            if self.plus:
                targets[:N_SINKS] = scores.max()
            self.targets[layer].append(targets)

    def finish(self, progress: Callable[[int, int], None]) -> Artefact:
        tensors: dict[str, Tensor] = {}
        for layer in range(self.shape.n_layers):
            progress(layer, self.shape.n_layers)
            with torch.inference_mode(False), torch.enable_grad():
                network = self.untrained(layer)
                if layer in self.inputs:
                    device = self.shape.device(layer)
                    inputs, targets = (torch.cat(one.pop(layer)).to(device) for one in (self.inputs, self.targets))
                    self.fit(network.to(device, torch.float32), inputs.float(), targets)
            tensors |= {f"layers.{layer}.{name}": one.cpu() for name, one in network.state_dict().items()}
        return Artefact(tensors)

    def untrained(self, seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.build()

    def build(self) -> nn.Module:
        raise NotImplementedError

    def fit(self, network: Any, inputs: Tensor, targets: Tensor) -> None:
        """Inputs [T, D] and scores [T, H], both float32."""
        raise NotImplementedError


class KVzapNetworks(Samples):
    """Regression on the logarithm of KVzip+'s scores: ridge for the linear kind, AdamW for the MLP."""

    plus = True

    def build(self) -> nn.Module:
        return predictor(self.shape.hidden_size, self.shape.n_heads, WIDTH if self.press.model_type == "mlp" else None)

    def fit(self, network: Any, inputs: Tensor, targets: Tensor) -> None:
        targets = targets.clamp(min=SMALLEST_SCORE).log()
        centre, scale, level = inputs.mean(0), inputs.std(0).clamp(min=1e-6), targets.mean(0)
        inputs, targets = (inputs - centre) / scale, targets - level
        if isinstance(network, nn.Linear):
            first = last = network
            gram = (inputs.T @ inputs).cpu().double() + torch.eye(inputs.shape[1])
            network.weight.data.copy_(torch.linalg.solve(gram, (inputs.T @ targets).cpu().double()).T)
            network.bias.data.zero_()
        else:
            first, _, last = network
            train(network, inputs, targets, mse_loss, 5e-3)
        # The network that is stored takes the hidden state as it is.
        first.weight.data /= scale
        first.bias.data -= first.weight.data @ centre
        last.bias.data += level


class Gates(Samples):
    """Cross-entropy between the gates' outputs and KVzip's scores."""

    plus = False

    def build(self) -> nn.Module:
        gate = Gate(self.shape.hidden_size, self.shape.n_heads, self.shape.group)
        nn.init.normal_(gate.k_base, std=0.1)  # equal sinks would stay equal
        return gate

    def fit(self, network: Any, inputs: Tensor, targets: Tensor) -> None:
        scale = inputs.square().mean(0).sqrt().clamp(min=1e-6)
        train(network, inputs / scale, targets.clamp(0, 1), binary_cross_entropy, 5e-3)
        network.q_proj.weight.data /= scale
        network.k_proj.weight.data /= scale


def train(network: nn.Module, inputs: Tensor, targets: Tensor, loss: Callable[..., Tensor], rate: float) -> None:
    """AdamW with cosine decay and clipped gradients."""
    generator, batches = torch.Generator().manual_seed(0), -(-len(inputs) // BATCH)
    optimizer = torch.optim.AdamW(network.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * batches)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(inputs), generator=generator).tensor_split(batches):
            optimizer.zero_grad()
            loss(network(inputs[rows]), targets[rows]).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            schedule.step()
