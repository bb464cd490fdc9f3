from dataclasses import dataclass, replace

import pytest
import torch

import kvpress_like as kv
from kvpress_like.backends.reference import partial
from kvpress_like.press import Needs
from kvpress_like.presses.fitting import segments, targets
from kvpress_like.presses.fitting.effort import EFFORTS
from kvpress_like.presses.fitting.fitted import FittedPress
from kvpress_like.presses.fitting.heads import Heads
from kvpress_like.presses.fitting.opening import with_opening
from kvpress_like.presses.reconstruction import kvgrad

from ..model.families import FAMILIES, family_model
from ..tiny import QUESTIONS, TEXT, tiny_model, tiny_pipeline, tiny_tokenizer
from .reference import assert_same_context, kept

ZIP = kv.KVzipPress()


def prefill_of(pipe, text=TEXT):
    found = []

    @dataclass
    class Keep(kv.BasePress):
        own_needs = Needs.CONTEXT

        def press_context(self, prefill):
            found.append(prefill)
            return prefill

    pipe.compress(text, Keep())
    return found[0]


def tune(monkeypatch, **settings):
    monkeypatch.setitem(EFFORTS, "medium", replace(EFFORTS["medium"], **settings))


def divergences(pipe, presses, **options):
    """Each press's or context's KL from the full cache along a text that no reference query has."""
    engine = pipe.engine
    contexts = [
        pipe.compress(TEXT),
        *(pipe.compress(TEXT, one, **options) if isinstance(one, kv.BasePress) else one for one in presses),
    ]
    prompt = engine.prompts.question(QUESTIONS[1], contexts[0].closing)
    answer = engine.prompts.encode("It goes at seven, from the north pier.")
    full, *others = engine.logprobs([(context, prompt, answer) for context in contexts])
    return [float((full.exp() * (full - other)).sum(-1).mean()) for other in others]


def test_it_is_the_selections_size_and_each_stage_brings_it_closer_to_the_full_cache(pipe):
    fitted, selected = pipe.compress(TEXT, FittedPress(0.9)), pipe.compress(TEXT, kv.KVgradPress(0.9))
    assert fitted.n_entries == selected.n_entries
    assert fitted.nbytes == selected.nbytes + 4 * selected.n_entries
    assert kept(fitted) != kept(selected)
    whole, linear, plain = divergences(
        pipe, [FittedPress(0.9), FittedPress(0.9, surplus=0, steps=0), kv.KVgradPress(0.9)]
    )
    assert whole < linear < 0.8 * plain


def test_without_surplus_and_steps_the_selections_keys_stay(pipe):
    fitted = pipe.compress(TEXT, FittedPress(0.75, ZIP, surplus=0, steps=0))
    selected = pipe.compress(TEXT, kv.KVzipPress(0.75))
    assert kept(fitted) == kept(selected)
    for ours, theirs in zip(fitted.layers.values(), selected.layers.values(), strict=True):
        assert torch.equal(ours.keys, theirs.keys)


@pytest.mark.parametrize("effort", EFFORTS)
def test_each_effort_keeps_the_size_and_runs_no_replay(pipe, monkeypatch, effort):
    selected, calls, scores = pipe.compress(TEXT, kv.KVgradPress(0.8)), [], kv.KVgradPress._scores
    monkeypatch.setattr(kv.KVgradPress, "_scores", lambda *args: calls.append(1) or scores(*args))
    assert pipe.compress(TEXT, FittedPress(0.8, effort=effort)).n_entries == selected.n_entries
    assert not calls
    after, before = divergences(pipe, [FittedPress(0.8, effort=effort), kv.KVzipPress(0.8)])
    assert after < 0.8 * before


def test_a_model_without_a_backward_pass_is_fitted_with_a_warning(pipe, monkeypatch):
    def fail(*_):
        raise RuntimeError("derivative is not implemented")

    monkeypatch.setattr(targets, "sensitivities", fail)
    with pytest.warns(UserWarning, match="weighs all layers alike.*derivative"):
        after, before = divergences(pipe, [FittedPress(0.8), kv.KVzipPress(0.8)])
    assert after < 0.8 * before


def test_kvgrads_backward_pass_keeps_no_copy_of_the_cache(pipe):
    prefill, saved = prefill_of(pipe), []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one) or one, lambda one: one):
        kvgrad.sensitivities(prefill, [5, 6, 7])
    cache = {part.untyped_storage().data_ptr() for one in prefill.layers for part in (one.keys, one.values)}
    long = [one for one in saved if one.dim() == 4 and max(one.shape) >= len(prefill.token_ids)]
    assert long
    assert {one.untyped_storage().data_ptr() for one in long} <= cache


def test_options_of_the_default_selection_still_count(pipe):
    context = pipe.compress(TEXT, kv.make_press("fitted", 0.8, layerwise=True))
    assert len({len(entries.keys) for entries in context.layers.values()}) == 1


def test_equal_layers_and_equal_heads_stay_equal(pipe, monkeypatch):
    tune(monkeypatch, segment=150)
    for inner, sizes in [(kv.KVzipPress(layerwise=True), sum), (kv.KVComposePress(), tuple)]:
        fitted, selected = (pipe.compress(TEXT, one) for one in (FittedPress(0.8, inner), inner.with_ratio(0.8)))
        assert kept(fitted) != kept(selected)
        for ours, theirs in zip(fitted.layers.values(), selected.layers.values(), strict=True):
            assert sizes(ours.lengths) == sizes(theirs.lengths)


def test_heads_in_one_batch_as_on_a_gpu_give_what_they_give_alone(pipe, monkeypatch):
    tune(monkeypatch, segment=150, shared=3)
    together = pipe.compress(TEXT, FittedPress(0.85, steps=0))
    monkeypatch.setitem(partial.BLOCK_ELEMENTS, True, 2000)
    alone = pipe.compress(TEXT, FittedPress(0.85, steps=0))
    assert kept(together) == kept(alone)
    for ours, theirs in zip(together.layers.values(), alone.layers.values(), strict=True):
        for name in ("keys", "values", "bias"):
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), atol=0.02, rtol=0)


def test_a_great_ridge_changes_nothing(pipe):
    stiff, plain = divergences(pipe, [FittedPress(0.75, ZIP, 1e9, surplus=0, steps=0), kv.KVzipPress(0.75)])
    assert stiff == pytest.approx(plain, rel=1e-3)


@pytest.mark.parametrize(("ratio", "inner"), [(0.3, None), (0.75, None), (0.97, None), (0.75, ZIP)])
def test_long_contexts_go_in_bounded_segments_keep_their_size_and_gain(pipe, monkeypatch, ratio, inner):
    tune(monkeypatch, segment=100, others=(1, 1), queries=200, shared=4)
    monkeypatch.setattr(segments, "SHARED_BYTES", 0)
    shapes, shares = [], Heads.shares
    monkeypatch.setattr(Heads, "shares", lambda self: shapes.append(shares(self).shape) or shares(self))
    presses = [FittedPress(ratio, inner or kv.KVgradPress()), kv.KVzipPress(ratio)]
    fitted, selected = (pipe.compress(TEXT, press) for press in presses)
    assert fitted.n_entries == selected.n_entries
    assert max(entries for _, entries, _ in shapes) < fitted.n_tokens / 2
    assert max(queries for _, _, queries in shapes) == 200
    after, before = divergences(pipe, presses)
    assert after < 0.8 * before


def test_a_sweep_runs_the_references_once(pipe, monkeypatch):
    passes, observe = [], segments.observe
    monkeypatch.setattr(segments, "observe", lambda *args: passes.append(1) or observe(*args))
    swept = pipe.compress_many(TEXT, [kv.Variant(FittedPress(ratio, ZIP)) for ratio in (0.5, 0.9)])
    assert len(passes) == 1
    assert_same_context(swept[1][0], pipe.compress(TEXT, FittedPress(0.9, ZIP)))


@pytest.mark.parametrize("inner", [ZIP, kv.KVgradPress()], ids=["kvzip", "default"])
def test_chunked_prefill_keeps_the_budget_asks_about_each_token_once_and_gains(pipe, monkeypatch, inner):
    options, starts, references = {"budget": 40, "prefill_chunk_size": 60}, [], segments.references
    monkeypatch.setattr(segments, "references", lambda *args: starts.append(args[1]) or references(*args))
    context = pipe.compress(TEXT, FittedPress(press=inner), **options)
    assert context.n_entries == 40 * 6
    assert starts == list(range(0, context.n_tokens, 60))
    assert all(
        head.tolist() == sorted(set(head.tolist())) for i in context.layers for head in context.kept_positions(i)
    )
    after, before = divergences(pipe, [FittedPress(press=inner), ZIP], **options)
    assert after < 0.8 * before


def test_a_fitted_context_can_be_fitted_again(pipe):
    first = pipe.compress(TEXT, FittedPress(0.5))
    fitted, selected = (pipe.compress(first, press, budget=20) for press in (FittedPress(), ZIP))
    assert fitted.n_entries == selected.n_entries == 20 * 6
    after, before = divergences(pipe, [fitted, selected])
    assert after < 0.8 * before


def test_the_templates_opening_is_offered_whole_and_once(pipe):
    whole = prefill_of(pipe)
    with torch.no_grad():
        pressed = kv.KVzipPress(0.9, n_sink=1).press_context(whole)
    before, after, full = (one.layer(1) for one in (pressed, with_opening(pressed, whole), whole))
    assert whole.n_opening > 1
    for h, (old, new) in enumerate(zip(before.lengths, after.lengths, strict=True)):
        positions = after.positions[h, :new]
        assert positions.tolist() == sorted({*range(whole.n_opening), *before.positions[h, :old].tolist()})
        assert torch.equal(after.values[h, :new], full.values[h, positions])


@dataclass
class Stride(kv.BasePress):
    """Its choices at two ratios have little in common, and it needs no room for a replay."""

    compression_ratio: float = 0.0
    own_needs = Needs.CONTEXT

    def press_context(self, prefill):
        layers = {i: prefill.layer(i) for i in prefill.runner.pressed}
        step = round(1 / (1 - self.compression_ratio))
        return prefill.with_layers({i: one.keep(one.positions % step == 0).pack() for i, one in layers.items()})


def test_a_users_own_selection_sets_the_size(pipe, monkeypatch):
    tune(monkeypatch, segment=100)
    fitted, selected = (pipe.compress(TEXT, press) for press in (FittedPress(0.9, Stride()), Stride(0.9)))
    assert [one.lengths for one in fitted.layers.values()] == [one.lengths for one in selected.layers.values()]


def test_a_context_that_fills_the_positions_is_only_selected():
    pipe = tiny_pipeline(tiny_model("gpt2", max_position_embeddings=64), tiny_tokenizer(template=False))
    with torch.no_grad():
        prefill = prefill_of(pipe, TEXT[:50])
        prefill.runner.position_limit = prefill.next_position
        fitted, selected = (press.press_context(prefill) for press in (FittedPress(0.9, Stride()), Stride(0.9)))
    assert [one.lengths for one in fitted.layers] == [one.lengths for one in selected.layers]


@pytest.mark.filterwarnings("ignore:.*one row at a time")
@pytest.mark.filterwarnings("ignore:FittedPress weighs all layers alike")
@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"falcon"}))  # which older Transformers cannot press
def test_every_family_keeps_its_budget_and_answers(family):
    pipe = tiny_pipeline(family_model(family))
    fitted, selected = (pipe.compress(TEXT[:80], one) for one in (FittedPress(0.9, steps=2), ZIP.with_ratio(0.9)))
    total = fitted.compression["total_entries"]
    expanded = total > selected.compression["total_entries"]  # the fit counts each head's entries, and KVzip latents
    assert fitted.n_entries == (total - int(0.9 * total) if expanded else selected.n_entries)
    assert torch.tensor(pipe(fitted, "?", max_new_tokens=1)["details"]["logprobs"]).isfinite().all()


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_stop_the_descent(pipe, mode):
    with mode():
        moved, still = (pipe.compress(TEXT, FittedPress(0.9, ZIP, steps=steps)) for steps in (4, 0))
    assert kept(moved) == kept(still)
    assert not torch.equal(moved.layers[1].keys, still.layers[1].keys)
    assert not moved.layers[1].keys.requires_grad


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_gains_on_a_gpu(dtype, monkeypatch):
    tune(monkeypatch, segment=150)
    pipe = tiny_pipeline(tiny_model().to(dtype), device="cuda")
    after, before = divergences(pipe, [FittedPress(0.75), kv.KVgradPress(0.75)])
    assert after < 0.8 * before


def test_sliding_layers_are_left_alone():
    pipe = tiny_pipeline(family_model("gemma2"))
    fitted, full = pipe.compress(TEXT, FittedPress(0.75)), pipe.compress(TEXT)
    assert fitted.layers[0].bias is None
    assert torch.equal(fitted.layers[0].values, full.layers[0].values)
    assert fitted.layers[1].bias.abs().max() > 0.1


def test_a_model_with_recurrent_layers_gains_too():
    after, before = divergences(tiny_pipeline(family_model("lfm2")), [FittedPress(0.75, ZIP), kv.KVzipPress(0.75)])
    assert after < 0.8 * before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    pipe = tiny_pipeline(tiny_model().to(dtype))
    entries = pipe.compress(TEXT, FittedPress(0.75)).layers[1]
    assert (entries.values.dtype, entries.bias.dtype) == (dtype, torch.float32)
    after, before = divergences(pipe, [FittedPress(0.75, ZIP), kv.KVzipPress(0.75)])
    assert after < 0.8 * before


def test_heads_that_keep_nothing_and_contexts_without_text(pipe):
    context = pipe.compress(TEXT, FittedPress(0.997))
    assert 0 in [length for entries in context.layers.values() for length in entries.lengths]
    for one in (context, pipe.compress("", FittedPress(0.5))):
        assert torch.tensor(pipe(one, "?", max_new_tokens=1)["details"]["logprobs"]).isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"compression_ratio": 1}, ValueError, "compression_ratio"),
        ({"ridge": 0}, ValueError, "ridge"),
        ({"surplus": -0.1}, ValueError, "surplus"),
        ({"steps": 1.5}, TypeError, "steps"),
        ({"effort": "most"}, ValueError, "effort must be low, medium or high"),
        ({"effort": ["low"]}, TypeError, "effort"),
        ({"press": "kvzip"}, TypeError, "must be a press"),
        ({"press": kv.SnapKVPress()}, ValueError, "cannot hold SnapKVPress"),
        ({"press": kv.KVzipPress(0.5)}, ValueError, "leave out KVzipPress's compression_ratio"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        FittedPress(**arguments)


def test_scores_used_for_two_selections_are_priced_once(pipe, monkeypatch):
    ticks, scores = [0.0], kv.KVzipPress._scores
    monkeypatch.setattr("kvpress_like.support.memo.Clock.now", lambda self: len(ticks))
    monkeypatch.setattr(kv.KVzipPress, "_scores", lambda *args: ticks.append(0.0) or scores(*args))
    swept = pipe.compress_many(TEXT, [kv.Variant(FittedPress(ratio, ZIP, steps=0)) for ratio in (0.5, 0.9)])
    assert [timing.scoring for _, timing in swept] == [1, 1]
