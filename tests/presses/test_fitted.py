from dataclasses import dataclass

import pytest
import torch

import kvpress_like as kv
from kvpress_like.entries import Entries
from kvpress_like.press import Needs
from kvpress_like.presses.fitting import quiz, reference, solver
from kvpress_like.presses.fitting.fitted import FittedPress

from ..compat.families import family_model
from ..tiny import QUESTIONS, TEXT, tiny_model, tiny_pipeline, tiny_tokenizer
from .reference import assert_same_context, kept

ZIP = kv.KVzipPress()  # a third of the default selection's cost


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


def divergences(pipe, presses, **options):
    """Each press's KL from the full cache along a text that no reference query has."""
    engine = pipe.engine
    contexts = [pipe.compress(TEXT), *(pipe.compress(TEXT, press, **options) for press in presses)]
    prompt = engine.prompts.question(QUESTIONS[1], contexts[0].closing)
    answer = engine.prompts.encode("It goes at seven, from the north pier.")
    full, *others = engine.logprobs([(context, prompt, answer) for context in contexts])
    return [float((full.exp() * (full - other)).sum(-1).mean()) for other in others]


def output_error(entries, target, form):
    """The squared error of the entries' attention output, by a plain softmax."""
    error = 0.0
    for h, (keys, values) in enumerate(
        zip(*(x.split(entries.lengths) for x in (entries.keys, entries.values)), strict=True)
    ):
        one = target.head(h)
        bias = 0 if entries.bias is None else entries.bias.split(entries.lengths)[h]
        shares = (form.logits(one.queries[None], keys)[0] + bias - one.total[:, None]).exp()
        output = (shares @ values + one.rest_output) / (shares.sum(1) + one.rest)[:, None]
        error += float((output - one.output).square().sum())
    return error


@pytest.fixture(scope="module")
def prefill(pipe):
    return prefill_of(pipe)


def test_it_keeps_the_selection_and_is_closer_to_the_full_cache(pipe):
    fitted, selected = pipe.compress(TEXT, FittedPress(0.75)), pipe.compress(TEXT, kv.KVgradPress(0.75))
    assert kept(fitted) == kept(selected)
    assert fitted.nbytes == selected.nbytes + 4 * selected.n_entries
    for ours, theirs in zip(fitted.layers.values(), selected.layers.values(), strict=True):
        assert torch.equal(ours.keys, theirs.keys)
    after, before = divergences(pipe, [FittedPress(0.75), kv.KVgradPress(0.75)])
    assert after < 0.7 * before


def test_a_great_ridge_changes_nothing(pipe):
    stiff, plain = divergences(pipe, [FittedPress(0.75, ZIP, ridge=1e9), kv.KVzipPress(0.75)])
    assert stiff == pytest.approx(plain, rel=1e-3)


def test_the_references_quote_every_token_once_and_the_probes_are_others(prefill):
    references = quiz.references(prefill, 0)
    assert [token for one in references for token in one.answer] == prefill.token_ids[prefill.n_opening :]
    assert max(len(one.answer) for one in references) <= quiz.LONGEST
    assert not [one for one in quiz.probes(prefill, 8) if one.question in [other.question for other in references]]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "gemma4_text", "gpt2"])
def test_targets_are_the_models_own_attention_and_the_fit_nears_them(family):
    prefill = prefill_of(tiny_pipeline(family_model(family)))
    rows = [one.question + one.answer for one in quiz.references(prefill, 0)][-3:]
    last, alone = prefill.runner.pressed[-1], []
    with torch.no_grad():
        target = reference.observe(prefill, rows)[last]
        for row in rows:
            prefill.replay(row, lambda seen: alone.append(seen.output) if seen.layer == last else None)
    torch.testing.assert_close(target.output, torch.cat(alone, 2).flatten(1, 2), atol=2e-4, rtol=0)

    form, layer = prefill.runner.form(last), prefill.layer(last)
    assert output_error(prefill.layers[last], target, form) < 1e-4
    part = layer.keep(layer.positions % 4 == 0).pack()
    assert output_error(solver.refit(part, target, form, 0.03), target, form) < 0.7 * output_error(part, target, form)


def test_one_of_equal_keys_comes_to_stand_for_them_all(prefill):
    form, generator = prefill.runner.form(0), torch.Generator().manual_seed(0)
    queries, own, keys, values = torch.randn(4, 1, 300, 16, generator=generator)
    keys, values = keys[:, :5], values[0, :15].view(3, 5, 16)
    full = Entries.whole(keys.repeat(1, 3, 1), values.view(1, 15, 16), 15)
    target = reference._target(queries[None], own, own, [1] * 300, full, form)
    fitted = solver.refit(Entries.whole(keys, values[:1], 15), target, form, 1e-6)
    torch.testing.assert_close(fitted.bias.exp(), torch.full((5,), 3.0), atol=1e-2, rtol=0)
    torch.testing.assert_close(fitted.values, values.mean(0), atol=1e-2, rtol=0)


def test_long_contexts_go_in_bounded_batches_and_still_gain(pipe, monkeypatch):
    monkeypatch.setattr(reference, "BATCH_TOKENS", 100)
    monkeypatch.setattr(reference, "SHARED_BYTES", 0)
    monkeypatch.setattr(solver, "ACTIVE", 24)
    shapes, solve = [], solver._solve
    monkeypatch.setattr(solver, "_solve", lambda inputs, *rest: shapes.append(inputs.shape) or solve(inputs, *rest))
    after, before = divergences(pipe, [FittedPress(0.75, ZIP), kv.KVzipPress(0.75)])
    assert after < 0.8 * before
    assert max(queries for queries, _ in shapes) <= 2 * 150
    assert max(entries for _, entries in shapes) == 24


def test_a_sweep_runs_the_references_once(pipe, monkeypatch):
    passes, observe = [], reference.observe
    monkeypatch.setattr(reference, "observe", lambda *args: passes.append(1) or observe(*args))
    swept = pipe.compress_many(TEXT, [kv.Variant(FittedPress(ratio, ZIP)) for ratio in (0.5, 0.9)])
    assert len(passes) == 1
    assert_same_context(swept[1][0], pipe.compress(TEXT, FittedPress(0.9, ZIP)))


def test_chunked_prefill_keeps_the_budget_and_gains(pipe):
    options = {"budget": 40, "prefill_chunk_size": 60}
    assert pipe.compress(TEXT, FittedPress(press=ZIP), **options).n_entries == 40 * 6
    after, before = divergences(pipe, [FittedPress(press=ZIP), ZIP], **options)
    assert after < 0.8 * before


def test_sliding_layers_are_left_alone():
    pipe = tiny_pipeline(family_model("gemma2"))
    fitted, full = pipe.compress(TEXT, FittedPress(0.75)), pipe.compress(TEXT)
    assert fitted.layers[0].bias is None
    assert torch.equal(fitted.layers[0].values, full.layers[0].values)
    assert fitted.layers[1].bias.abs().max() > 0.1


@pytest.mark.filterwarnings("ignore:.*one row at a time")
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


def test_references_stay_within_learned_positions():
    pipe = tiny_pipeline(tiny_model("gpt2", max_position_embeddings=256), tiny_tokenizer(template=False))
    prefill = prefill_of(pipe, (TEXT * 2)[:280])
    assert quiz.room_after(prefill) < 30
    with torch.no_grad():
        assert all(batch[0].output.isfinite().all() for batch in reference.targets(prefill, 0))


def test_heads_that_keep_nothing_and_contexts_without_text(pipe):
    context = pipe.compress(TEXT, FittedPress(0.997, ZIP))
    assert 0 in [length for entries in context.layers.values() for length in entries.lengths]
    for one in (context, pipe.compress("", FittedPress(0.5))):
        assert torch.tensor(pipe(one, "?", max_new_tokens=1)["details"]["logprobs"]).isfinite().all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"compression_ratio": 1}, ValueError, "compression_ratio"),
        ({"ridge": 0}, ValueError, "ridge"),
        ({"press": "kvzip"}, TypeError, "must be a press"),
        ({"press": kv.SnapKVPress()}, ValueError, "cannot hold SnapKVPress"),
        ({"press": kv.KVzipPress(0.5)}, ValueError, "leave out KVzipPress's compression_ratio"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        FittedPress(**arguments)
