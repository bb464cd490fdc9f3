"""A user's press gives the same result whether or not it declares what it does."""

from dataclasses import dataclass

import pytest
import torch

import kvpress_like as kv
from kvpress_like.ratio import n_kept

from ..model.families import family_model
from ..tiny import TEXT, tiny_pipeline
from .reference import assert_same_context


@dataclass
class Attended(kv.ScorerPress):
    def score_layer(self, layer):
        return sum(block.sum(2).mean(1) for block in layer.attention(layer.tokens[-32:]))


class DeclaredAttended(Attended):
    own_needs = kv.Needs.LAYERS | kv.Needs.QUERIES


def logprobs(pipe, **options):
    return pipe(TEXT, question="Who?", max_new_tokens=24, ignore_eos=True, **options)["details"]["logprobs"]


@pytest.mark.parametrize(
    "run",
    [
        lambda pipe, kind: logprobs(pipe, press=kind(), max_cache_bytes=40_000),
        lambda pipe, kind: logprobs(pipe, press=kv.DecodingPress(kind(), 8, 64)),
        lambda pipe, kind: logprobs(pipe, press=kv.BlockPress(kind(0.5), 32)),
        lambda pipe, kind: pipe.compress(pipe.compress(TEXT), kind(0.7)).kept_positions(1)[0].tolist(),
    ],
)
def test_queries(pipe, run):
    assert run(pipe, Attended) == run(pipe, DeclaredAttended)


def test_scores_that_read_the_ratio(pipe):
    @dataclass
    class Middle(kv.ScorerPress):
        def score_layer(self, layer):
            return -(layer.positions - n_kept(layer.width, self.compression_ratio)).abs().float()

    swept = pipe.compress_many(TEXT, [kv.Variant(Middle(0.5)), kv.Variant(Middle(0.9))])
    assert_same_context(swept[1][0], pipe.compress(TEXT, Middle(0.9)))


def test_methods_are_called_without_their_flags(pipe):
    calls = []

    class Both(kv.KnormPress):
        def press_context(self, prefill):
            calls.append("context")
            return prefill

        def press_step(self, layer, state):
            calls.append("step")
            return layer

    pipe(TEXT, question="Who?", press=Both(0.5), max_new_tokens=1)
    assert calls == ["context", "step", "step", "step"]


def test_moved_keys():
    class Closing(kv.BasePress):
        def press_layer(self, layer):
            return layer.keep(layer.positions % 2 == 0).without_gaps()

    class Declared(Closing):
        own_needs = kv.Needs.LAYERS | kv.Needs.NEW_POSITIONS

    pipe = tiny_pipeline(family_model("gemma3_text"))
    torch.testing.assert_close(logprobs(pipe, press=Closing()), logprobs(pipe, press=Declared()))
