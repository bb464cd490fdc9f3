"""Training a compressed cache end to end, on text that the model writes about the context."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from random import Random
from statistics import fmean

import torch
from torch import Tensor

from kvpress_like.kv.entries import Entries
from kvpress_like.model.activations import gradient_bytes
from kvpress_like.model.runner import Runner
from kvpress_like.prefill import Prefill
from kvpress_like.press import BasePress, Needs, check_ratio
from kvpress_like.support.checks import check_int, check_number
from kvpress_like.support.namesakes import at_ratio

from ..reconstruction.kvgrad import frozen
from .fitted import FittedPress, check_selection
from .gradients import row_logits
from .probing import Probe, answer_probes, divergences, probe_prompts
from .rounding import coarse_bits

ROWS = 4  # exchanges in a step
WRITTEN_TOGETHER = 16  # exchanges whose whole distributions are held at once
HELD_OUT = 5  # one exchange in so many is kept from the training, to judge it by


@dataclass
class CartridgePress(BasePress):
    """Trains the entries of `press` to predict as the full cache does. After Cartridges, arXiv 2506.06266.

    The full cache answers `n_exchanges` questions on the context, in up to `answer_length` tokens. Adam then takes
    `steps` steps on the KL along four of them at a time. A step moves an entry by about `learning_rate` of its head's
    spread. If the result is no better on the exchanges that were held out, the untrained entries stay.
    """

    compression_ratio: float = 0.0
    press: BasePress = field(default_factory=FittedPress)
    steps: int = 16
    n_exchanges: int = 40
    answer_length: int = 20
    learning_rate: float = 0.02

    own_needs = Needs.CONTEXT

    def validate(self) -> None:
        check_ratio(self.compression_ratio)
        check_int("steps", self.steps, 1)
        check_int("n_exchanges", self.n_exchanges, 2)
        check_int("answer_length", self.answer_length, 1)
        check_number("learning_rate", self.learning_rate, 0, ends="()")
        check_selection(self, self.press)

    def check_room(self, prefill: Prefill) -> None:
        self._prompts(prefill)
        at_ratio(self.press, self.compression_ratio).check_room(prefill)

    def working_bytes(self, runner: Runner, n_tokens: int, share: float) -> int:
        logits = WRITTEN_TOGETHER * self.answer_length * runner.config.vocab_size
        training = gradient_bytes(runner, 2 * ROWS * self.answer_length) + int(
            10 * share * n_tokens * runner.token_bytes
        )
        return max(super().working_bytes(runner, n_tokens, share), 8 * logits, training)

    def press_context(self, prefill: Prefill) -> Prefill:
        start = at_ratio(self.press, self.compression_ratio).press_context(prefill)
        removed = any(start.layers[i].lengths != prefill.layers[i].lengths for i in prefill.runner.pressed)
        if not removed or len(prefill.token_ids) <= prefill.n_opening:
            return start
        key = CartridgePress, self.n_exchanges, self.answer_length
        exchanges = prefill.memo.get(key, lambda: self._self_study(prefill))
        held_out, studied = exchanges[::HELD_OUT], [one for n, one in enumerate(exchanges) if n % HELD_OUT]
        trained = self._trained(start, Random(prefill.seed or 0).sample(studied, len(studied)))
        before, after = (fmean(divergences(one, held_out)) for one in (start, trained))
        report = {"untrained_kl": before, "trained_kl": after if after < before else before}
        return replace(trained if after < before else start, report={**start.report, **report})

    def _prompts(self, prefill: Prefill) -> list[list[int]]:
        return probe_prompts(prefill, self.n_exchanges, self.answer_length, "CartridgePress")

    def _self_study(self, prefill: Prefill) -> list[Probe]:
        prompts, exchanges = self._prompts(prefill), list[Probe]()
        for first in range(0, len(prompts), WRITTEN_TOGETHER):
            written = answer_probes(prefill, prompts[first : first + WRITTEN_TOGETHER], self.answer_length)
            exchanges += [one.lumped() for one in written]
        return exchanges

    def _trained(self, start: Prefill, exchanges: Sequence[Probe]) -> Prefill:
        runner, stream = start.runner, cycle(exchanges)
        # Keys that were fitted on their coarse grid would be rounded anew if they moved.
        names = ("values", "bias") if coarse_bits(start) else ("keys", "values", "bias")
        layers = {i: _Moves(runner.computed(start.layers[i]), names) for i in runner.pressed}
        moves = [move for layer in layers.values() for move in layer.moves.values()]
        optimiser, student = torch.optim.Adam(moves, betas=(0.8, 0.95)), replace(start, runner=frozen(runner))
        for step in range(self.steps):
            batch = [*islice(stream, ROWS)]
            with torch.enable_grad():
                moved = student.with_layers({i: layer.entries() for i, layer in layers.items()})
                logits = row_logits(moved, [(one.tokens, len(one.expected)) for one in batch])
                loss = torch.stack([*map(Probe.divergence, batch, logits)]).mean()
                for move, gradient in zip(moves, torch.autograd.grad(loss, moves, allow_unused=True), strict=True):
                    move.grad = gradient
            optimiser.param_groups[0]["lr"] = self.learning_rate * (1 - step / self.steps)
            optimiser.step()
            start.progress("train", step + 1, self.steps)
        return start.with_layers({i: layer.entries() for i, layer in layers.items()})


class _Moves:
    """How far one layer's entries have moved, in float32 and in units of each head's spread."""

    def __init__(self, start: Entries, names: Sequence[str]) -> None:
        self.start = start.map(torch.clone)  # a backward pass cannot save what was made in inference mode
        parts = {name: part for name in names if (part := getattr(start, name)) is not None}
        self.moves = {
            name: torch.zeros_like(part, dtype=torch.float32).requires_grad_() for name, part in parts.items()
        }
        self.units = {name: 1 if name == "bias" else _spreads(part, start.lengths) for name, part in parts.items()}

    def entries(self) -> Entries:
        parts = ((name, getattr(self.start, name), move) for name, move in self.moves.items())
        return replace(
            self.start, **{name: (part + move * self.units[name]).to(part.dtype) for name, part, move in parts}
        )


def _spreads(rows: Tensor, lengths: Sequence[int]) -> Tensor:
    """[E, 1]: for each entry, how far those of its head lie from their mean."""
    heads = rows.float().split(list(lengths))
    return torch.cat([(head - head.mean(0)).square().mean().sqrt().expand(len(head), 1) for head in heads])
