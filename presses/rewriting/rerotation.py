"""Closing the gaps that eviction leaves in the positions."""

from dataclasses import dataclass

from kvpress_like.compat import helpers
from kvpress_like.layer import Layer
from kvpress_like.prefill import Prefill
from kvpress_like.press import Needs

from ..nesting import Rewriter, check_inner, survivors


@dataclass
class KeyRerotationPress(Rewriter):
    """Rotates the kept keys to positions 0, 1, 2, ..., so that the text goes on from the cache's length."""

    own_needs = Needs.LAYERS | Needs.NEW_POSITIONS
    heads_agree = True

    def validate(self) -> None:
        check_inner(self, self.press, Needs.STEPS)

    def press_layer(self, layer: Layer) -> Layer:
        kept = survivors(self.inner, layer)
        return kept if self.inner.needs & Needs.CONTEXT else kept.without_gaps()

    def press_context(self, prefill: Prefill) -> Prefill:
        kept = self.inner.press_context(prefill)
        gapped = (i for i in kept.runner.pressed if min(kept.layers[i].lengths) < kept.layers[i].next_position)
        return kept.with_layers({i: kept.layer(i).without_gaps().pack() for i in gapped})

    rerotate_keys = staticmethod(helpers.rerotate_keys)
