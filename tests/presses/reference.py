"""Plain, slow forms of what the presses compute, and ways to look at their results."""

from dataclasses import dataclass, field

import torch

import kvpress_like as kv

from ..tiny import TEXT


@dataclass
class Capture(kv.BasePress):
    layers: list = field(default_factory=list)

    def press_layer(self, layer):
        self.layers.append(layer)
        return layer


def captured_layers(pipe, text=TEXT):
    press = Capture()
    pipe.compress(text, press, seed=0)
    return press.layers


def attention(layer):
    """[H, G, N, N] of a whole prefill."""
    logits = layer.tokens.queries @ layer.keys[:, None].mT / layer.keys.shape[-1] ** 0.5
    return (logits + torch.full_like(logits, -torch.inf).triu(1)).softmax(-1)


def held(layer):
    """Each head's original positions."""
    return [row[:n].tolist() for row, n in zip(layer.positions, layer.lengths, strict=True)]


def kept(context):
    """Each layer's heads' original positions."""
    return [[head.tolist() for head in context.kept_positions(index)] for index in context.layers]


def top(scores, count):
    """Each head's `count` best positions, in order."""
    return scores.topk(count).indices.sort().values.tolist()


def assert_same_context(one, other):
    assert kept(one) == kept(other)
    assert one.next_position == other.next_position
    for a, b in zip(one.layers.values(), other.layers.values(), strict=True):
        torch.testing.assert_close((a.keys, a.values, a.bias), (b.keys, b.values, b.bias))


def assert_same_details(one, other):
    assert one["token_ids"] == other["token_ids"]
    torch.testing.assert_close(one["logprobs"], other["logprobs"], atol=1e-4, rtol=0)
