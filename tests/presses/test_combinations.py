"""Presses inside presses, and presses that act while decoding."""

from dataclasses import dataclass, replace

import pytest
import torch

import kvpress_like as kv
from kvpress_like import (
    AdaKVPress,
    ComposedPress,
    DecodingPress,
    KeyDiffPress,
    KeyRerotationPress,
    KnormPress,
    KVzipPress,
    PrefillDecodingPress,
    SnapKVPress,
)

from ..tiny import TEXT, tiny_model, tiny_pipeline
from .reference import assert_same_context, assert_same_details, held, kept

ASK = {"max_new_tokens": 6, "eos_token_id": [], "seed": 0}
SCORER_WRAPPERS = [
    AdaKVPress,
    kv.CriticalKVPress,
    kv.CriticalAdaKVPress,
    lambda press: kv.BlockPress(press, 32),
    lambda press: kv.ChunkPress(press, 50),
    kv.ChunkKVPress,
    kv.EntropyGatedChunkKVPress,
    KeyRerotationPress,
    kv.MergingPress,
    lambda press: kv.PerLayerCompressionPress(press, [0.5] * 3),
    lambda press: ComposedPress([press]),
    lambda press: PrefillDecodingPress(press),
]
SCORERS = [
    kind
    for name in kv.presses.__all__
    if isinstance(kind := getattr(kv, name), type) and ".scorers." in kind.__module__
]


def watch(pipe, press, **options):
    """The first layer after each step of an answer."""
    layers = []

    class Spy(kv.BasePress):
        own_needs = kv.Needs.STEPS

        def press_step(self, layer, state):
            layers.append(layer)
            return layer

    pipe(TEXT, "Who?", press=ComposedPress([press, Spy()]), **ASK | options)
    return layers[::3]


@pytest.fixture(scope="module")
def uneven(layer):
    pressed = AdaKVPress(KnormPress(0.25)).apply(layer)
    assert not pressed.even
    return pressed


@pytest.mark.filterwarnings("ignore:CriticalKV weighs")
@pytest.mark.parametrize("scorer", SCORERS)
def test_every_scorer_works_in_every_wrapper_on_even_and_uneven_heads(layer, uneven, scorer):
    for wrap in SCORER_WRAPPERS:
        for before in (layer, uneven):
            after = wrap(scorer(0.5)).apply(before)
            assert 0.35 < after.length / before.length < 0.65
            assert all(sorted({*new} & {*old}) == new for new, old in zip(held(after), held(before), strict=True))
            assert after.pack().values.isfinite().all()


def test_a_head_may_be_empty(layer):
    lopsided = layer.keep(torch.tensor([[False], [True]]))
    wrapped = [wrap(SnapKVPress(0.5, 8)) for wrap in SCORER_WRAPPERS]
    for press in [*wrapped, *(scorer(0.5) for scorer in SCORERS), kv.DMSPress(KnormPress(), 0, 8)]:
        empty, other = press.apply(lopsided).lengths
        assert empty == 0 < other < layer.width


@dataclass
class SixArguments(kv.ScorerPress):
    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        return -keys.norm(dim=-1)


@pytest.mark.parametrize("wrap", SCORER_WRAPPERS)
def test_a_users_scorer_works_inside(layer, wrap):
    assert held(wrap(SixArguments(0.5)).apply(layer)) == held(wrap(KnormPress(0.5)).apply(layer))


@pytest.mark.parametrize(
    ("make", "entries"),
    [
        (lambda: ComposedPress([SnapKVPress(0.5, 8), AdaKVPress(KeyDiffPress(0.5))]), 38),
        (lambda: ComposedPress([SnapKVPress(0.5, 8), KVzipPress(0.5)]), 38),
        (lambda: ComposedPress([KVzipPress(0.5, layerwise=True), AdaKVPress(KeyDiffPress(0.5))]), 38),
        (lambda: ComposedPress([KeyDiffPress(0.5), kv.KVComposePress(False, 0.5), kv.KnormPress(0)]), 38),
        (lambda: ComposedPress([KeyRerotationPress(KeyDiffPress(0.5)), SnapKVPress(0.5, 8)]), 38),
        (lambda: KeyRerotationPress(KVzipPress(0.5)), 76),
        (lambda: KeyRerotationPress(kv.MergingPress(AdaKVPress(SnapKVPress(0.5, 8)))), 76),
        (lambda: kv.PerLayerCompressionPress(kv.CriticalKVPress(SnapKVPress()), [0.0, 0.5, 1]), 76),
        (lambda: PrefillDecodingPress(KVzipPress(0.5), kv.CAMPress(AdaKVPress(SnapKVPress()), 2, 40)), 76),
        (
            lambda: PrefillDecodingPress(
                AdaKVPress(KnormPress(0.5)), DecodingPress(kv.ChunkKVPress(SnapKVPress()), 2, 40)
            ),
            76,
        ),
        (lambda: PrefillDecodingPress(KeyRerotationPress(KnormPress(0.5)), DecodingPress(kv.CapPress(), 2, 40)), 76),
    ],
)
def test_sound_combinations_work(pipe, make, entries):
    result = pipe(TEXT, "Who?", press=make(), **ASK)
    assert result["compression"]["kept_entries"] == 6 * entries
    assert torch.tensor(result["details"]["logprobs"]).isfinite().all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AdaKVPress(KVzipPress()), "must be a ScorerPress"),
        (lambda: kv.DMSPress(AdaKVPress(KnormPress()), 0), "must be a ScorerPress"),
        (lambda: kv.DMSPress(kv.CompactorPress(), 0, decoding=True), "whole prefill"),
        (kv.CriticalAdaKVPress, "must be a ScorerPress"),
        (kv.MergingPress, "must be a press"),
        (lambda: kv.MergingPress(KVzipPress()), "all layers at once"),
        (lambda: kv.PerLayerCompressionPress(kv.ThinKPress(), [0.5]), "no compression_ratio"),
        (lambda: ComposedPress(KnormPress()), "list of presses"),
        (lambda: ComposedPress([KVzipPress(), SnapKVPress()]), "reads queries"),
        (lambda: ComposedPress([KeyRerotationPress(KnormPress()), KVzipPress()]), "rerotation last"),
        (lambda: KeyRerotationPress(DecodingPress(KnormPress())), "while decoding"),
        (lambda: DecodingPress(KVzipPress()), "all layers at once"),
        (lambda: DecodingPress(KeyRerotationPress(KnormPress())), "new positions"),
        (lambda: DecodingPress(AdaKVPress(kv.CompactorPress())), "whole prefill"),
        (lambda: DecodingPress(kv.ThinKPress()), "no ratio"),
        (lambda: kv.CAMPress(kv.ChunkKVPress(KnormPress())), "ScorerPress or an AdaKVPress"),
        (lambda: PrefillDecodingPress(DecodingPress(KnormPress())), "give it as decoding_press"),
        (lambda: PrefillDecodingPress(None, KnormPress()), "does nothing while decoding"),
    ],
)
def test_unsound_combinations_are_refused_on_construction(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_member_after_a_rerotation_sees_the_last_tokens_in_place(layer):
    recent = kv.StreamingLLMPress(0.5, n_sink=0)  # the survivors move as one, so their attention must not change
    moved, unmoved = (ComposedPress([one, SnapKVPress(0.5, 8)]) for one in (KeyRerotationPress(recent), recent))
    assert held(moved.apply(layer)) == held(unmoved.apply(layer))


@pytest.mark.parametrize("nest", [lambda press: ComposedPress([press]), PrefillDecodingPress])
def test_finch_and_rerotation_work_the_same_inside_another_press(nest):
    pipe, finch = tiny_pipeline(), kv.FinchPress(0.5)
    size = pipe.model.config.vocab_size
    assert finch.update_model_and_tokenizer(pipe.model, pipe.tokenizer) is pipe.tokenizer
    assert (finch.delimiter_token_id, pipe.model.config.vocab_size) == (size, size + 1)
    for press, text in ((finch, TEXT + "<|finch_sep|>Who?"), (KeyRerotationPress(KnormPress(0.5)), TEXT + "Who?")):
        context = pipe.compress(text, nest(press))
        assert context.next_position == 78
        assert_same_context(context, pipe.compress(text, press))
    assert finch.window_size == 4


def test_rerotation_reads_past_the_position_limit():
    pipe = tiny_pipeline(tiny_model(max_position_embeddings=100))
    press = KeyRerotationPress(kv.StreamingLLMPress())
    context = pipe.compress(TEXT, press, budget=40, prefill_chunk_size=30)
    assert (context.next_position, kept(context)[0][0]) == (40, [*range(4), *range(116, 152)])


def test_pyramid_has_the_same_shape_in_chunks(pipe):
    whole, chunked = (
        [e.lengths for e in pipe.compress(TEXT, kv.PyramidKVPress(0, 2), budget=50, **options).layers.values()]
        for options in ({}, {"prefill_chunk_size": 30})
    )
    assert whole == chunked == [(98, 98), (50, 50), (2, 2)]


def test_dms_in_chunks_drops_the_same_from_the_first_layer(pipe):
    press = kv.DMSPress(KnormPress(), -4.6, 40)
    whole, chunked = (kept(pipe.compress(TEXT, press, prefill_chunk_size=size))[0] for size in (None, 25))
    assert whole == chunked and 40 < len(whole[0]) < 140


@pytest.mark.parametrize("window", [4, 10])
def test_a_second_dms_that_drops_nothing_changes_nothing(pipe, window):
    strict, lax = kv.DMSPress(KnormPress(), -4.6, 10, True), kv.DMSPress(KnormPress(), -1e9, window, True)
    alone, both = (pipe(TEXT, question="Who?", press=one, **ASK) for one in (strict, ComposedPress([strict, lax])))
    assert both["compression"]["kept_entries"] == alone["compression"]["kept_entries"]
    assert_same_details(both["details"], alone["details"])


def test_a_saved_dms_mark_without_a_window_still_dooms(pipe, tmp_path):
    press = kv.DMSPress(KnormPress(), -4.6, 10, True)
    context = pipe.compress(TEXT, press)
    assert any(entries.marks for entries in context.layers.values())
    layers = {
        i: replace(entries, marks={name.removesuffix("_10"): mark for name, mark in entries.marks.items()})
        for i, entries in context.layers.items()
    }
    replace(context, layers=layers).save(tmp_path / "context")
    loaded = kv.CompressedContext.load(tmp_path / "context")
    new, old = (pipe(one, question="Who?", press=press, **ASK)["details"] for one in (context, loaded))
    assert_same_details(old, new)


@pytest.mark.parametrize(
    "press",
    [
        DecodingPress(SnapKVPress(0, 8), 5, 30, 2),
        DecodingPress(AdaKVPress(kv.ExpectedAttentionPress()), 5, 30, 0),
        DecodingPress(kv.MergingPress(KeyDiffPress()), 5, 30),
        kv.CAMPress(kv.TOVAPress(), 5, 30),
        kv.CAMPress(AdaKVPress(SnapKVPress(0, 8)), 5, 30),
    ],
)
def test_a_long_answer_stays_within_the_target(pipe, press):
    layers = watch(pipe, press, max_new_tokens=25)
    assert [layer.length for layer in layers[4:]] == [30, 31, 32, 33, 34] * 4 + [30]


def test_streaming_keeps_its_sinks_and_newest_through_an_answer(pipe):
    last = watch(pipe, DecodingPress(kv.StreamingLLMPress(), 2, 10), max_new_tokens=7)[-1]
    assert held(last)[0] == [*range(4), *range(last.n_seen - 6, last.n_seen)]


def test_the_buffer_holds_the_latest_calls(pipe):
    seen = []

    class Peek(KnormPress):
        own_needs = kv.Needs.LAYERS | kv.Needs.QUERIES

        def score_layer(self, layer):
            seen.append((layer.n_seen - layer.tokens.positions).tolist())
            return super().score_layer(layer)

    pipe(TEXT, "Who?", press=DecodingPress(Peek(), 6, 100, 2), **ASK)
    assert seen == [[3, 2, 1]] * 3


def test_a_decode_press_can_be_given_to_a_compressed_context(pipe):
    first, second = SnapKVPress(0.5), DecodingPress(KeyDiffPress(), 2, 40)
    later = pipe(pipe.compress(TEXT, first), "Who?", press=second, **ASK)
    assert_same_details(
        later["details"], pipe(TEXT, "Who?", press=PrefillDecodingPress(first, second), **ASK)["details"]
    )
