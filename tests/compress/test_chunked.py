from dataclasses import dataclass, field

import pytest
import torch

import kvpress_like as kv
from kvpress_like.compress.options import PrefillOptions
from kvpress_like.inputs.prompts import ContextPrompt

from ..tiny import TEXT, generated, tiny_model, tiny_pipeline


@pytest.mark.parametrize("size", [1, 37])
def test_with_no_press_chunks_change_nothing(pipe, size):
    out = pipe(TEXT, question="Who?", prefill_chunk_size=size, max_new_tokens=12)
    assert out["details"]["token_ids"] == generated(pipe, TEXT, "Who?", 12)


@dataclass
class Watched(kv.AdaKVPress):
    lengths: list = field(default_factory=list)

    def press_layer(self, layer):
        self.lengths.append(layer.length)
        return super().press_layer(layer)


@pytest.mark.parametrize(("ratio", "budget"), [(0, 19), (0.875, None)])
def test_the_cache_never_exceeds_the_budget_and_a_chunk(pipe, ratio, budget):
    press = Watched(kv.SnapKVPress(ratio, window_size=4))
    context = pipe.compress(TEXT, press=press, budget=budget, prefill_chunk_size=16)
    assert (max(press.lengths), context.n_entries) == (19 + 16, 19 * 6)
    for kept in context.kept_positions(1):
        assert kept.tolist() == sorted(set(kept.tolist()))
        assert kept[-1] == context.n_tokens - 1


def test_streaming_llm_keeps_the_sinks_and_the_newest(pipe):
    context = pipe.compress(TEXT, press=kv.StreamingLLMPress(), budget=10, prefill_chunk_size=25)
    assert context.kept_positions(2)[0].tolist() == [0, 1, 2, 3, *range(146, 152)]


def test_rerotation_reads_a_text_longer_than_the_models_positions():
    pipe, press = tiny_pipeline(tiny_model(max_position_embeddings=96)), kv.KeyRerotationPress(kv.StreamingLLMPress())
    with pytest.raises(ValueError, match=r"has 96.*KeyRerotationPress"):
        pipe.compress(TEXT * 4, press=kv.StreamingLLMPress(), budget=40, prefill_chunk_size=32)
    context = pipe.compress(TEXT * 4, press=press, budget=40, prefill_chunk_size=32)
    kept = context.kept_positions(0)[0]
    assert (context.next_position, kept[-1]) == (40, context.n_tokens - 1)
    # The first layer's keys depend on nothing but their tokens and positions.
    fresh = pipe.engine.compress(
        ContextPrompt([context.token_ids[i] for i in kept], ""), [kv.Variant()], PrefillOptions()
    )[0][0]
    torch.testing.assert_close(context.layers[0].keys, fresh.layers[0].keys, atol=1e-4, rtol=0)
    assert len(pipe(context, question="Who?", max_new_tokens=4, ignore_eos=True)["details"]["token_ids"]) == 4
