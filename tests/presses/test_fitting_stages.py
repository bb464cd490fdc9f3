from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from kvpress_like.model.attention import AttentionParams
from kvpress_like.presses.fitting import descent, exchanges, solver, synthetic_queries, targets
from kvpress_like.presses.fitting.effort import EFFORTS
from kvpress_like.presses.fitting.heads import FITTED, Heads
from kvpress_like.presses.fitting.pool import Pool
from kvpress_like.presses.fitting.pruning import prune
from kvpress_like.presses.fitting.segments import BEYOND, Plan
from kvpress_like.presses.fitting.stacks import ranks
from kvpress_like.presses.fitting.targets import Target

from ..model.families import family_model
from ..tiny import TEXT, tiny_model, tiny_pipeline, tiny_tokenizer
from .test_fitted import prefill_of

FORM, MEDIUM = AttentionParams(0.25), EFFORTS["medium"]


def heads_of(target, params, keys, values):
    zeros = torch.zeros(keys.shape[:2])
    index = torch.arange(keys.shape[1]).expand_as(zeros)
    return Heads(target, params, index, zeros == 0, zeros != 0, keys, values, zeros, zeros, zeros, index)


def made_up(keys, values, scale=1.0):
    """One head whose target is a plain softmax over these entries and an empty one outside them."""
    queries = torch.randn(1, 800, 16, generator=torch.Generator().manual_seed(1))
    logits = torch.cat([FORM.logits(queries, keys[0]), torch.zeros(1, 800, 1)], 2)
    weights = logits.softmax(-1)
    output = weights[..., :-1] @ values
    outside = weights[..., -1], torch.zeros_like(output)
    measure = torch.ones(1, 800), scale * torch.eye(16)[None]
    return heads_of(Target(queries, output, logits.logsumexp(-1), *outside, *measure), FORM, keys, values)


def drawn(count):
    return torch.randn(2, 1, count, 16, generator=torch.Generator().manual_seed(0))


def first(heads, count):
    return only(heads, slice(count))


def only(heads, which):
    return heads_of(heads.target, heads.params, heads.keys[:, which], heads.values[:, which])


def pruned(parts, room):
    """The indices that stay in each of these single heads, which share their room."""
    stacks = [(replace(one, keys=one.keys[0], values=one.values[0]), [one.index.shape[1]]) for one in parts]
    count = sum(int(one.new.sum()) for one in parts)
    masks = prune(stacks, [torch.tensor([0])] * len(parts), [count], [room], 0.03, MEDIUM.shrink)
    return [one.index[mask].tolist() for one, mask in zip(parts, masks, strict=True)]


def test_the_references_quote_every_token_once_and_the_probes_are_others(pipe):
    prefill = prefill_of(pipe)
    references = synthetic_queries.references(prefill, 0, MEDIUM.answers)
    assert [token for one in references for token in one.answer] == prefill.token_ids[prefill.n_opening :]
    assert max(len(one.answer) for one in references) <= MEDIUM.answers[1]
    assert all(one.sequel == after.answer[: synthetic_queries.N_SEQUEL] for one, after in pairwise(references))
    assert not [
        one for one in synthetic_queries.probes(prefill, 8) if one.question in [other.question for other in references]
    ]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "gemma4_text", "gpt2", "llama4_text"])
def test_targets_are_the_models_own_attention_and_the_fit_nears_them(family, monkeypatch):
    monkeypatch.setattr(exchanges, "GAP", 0)
    prefill = prefill_of(tiny_pipeline(family_model(family)))
    rows = [one.question + one.answer for one in synthetic_queries.references(prefill, 0, MEDIUM.answers)][-3:]
    last, alone, stop = prefill.runner.pressed[-1], [], len(prefill.token_ids) - 30
    found, count, holders = {}, len(prefill.layers[last].lengths), prefill.runner.holders
    with torch.no_grad():
        exchanges.observe(prefill, rows, {last: [stop] * count}, found.__setitem__)
        parts = [part.flatten(1, 2) for part in vars(found[last]).values()]
        target = Target(*parts, torch.ones_like(parts[2]), targets.stakes_of(prefill, [])[last].metric)
        for row in rows:
            prefill.replay(row, alone.append)
    readers = [seen.output for seen in sorted(alone, key=lambda one: one.layer) if holders[seen.layer] == last]
    torch.testing.assert_close(target.output, torch.cat(readers, 2).flatten(1, 2), atol=2e-4, rtol=0)

    layer = prefill.layer(last)
    whole = heads_of(target, prefill.runner.params(last), layer.keys[:, :stop], layer.values[:, :stop])
    part = only(whole, slice(None, None, 4))
    assert whole.errors().sum() < 1e-5 * part.errors().sum()
    linear = solver.fit_biases_and_values(part, 0.03)
    assert linear.errors().sum() < 0.9 * part.errors().sum()
    assert descent.descend(linear, 12, 256, torch.float32).errors().sum() < 0.95 * linear.errors().sum()


@pytest.mark.parametrize(("limits", "expected"), [((2, 2), 2), ((4, 50), 4), ((1, 50), 2), ((1, 1), 1)])
def test_a_segment_is_joined_by_a_share_of_the_other_exchanges_within_limits(pipe, limits, expected):
    plan = Plan(prefill_of(pipe), 0, replace(MEDIUM, answers=(4, 4), others=limits), gradients=False)
    plan.beginnings, plan.firsts = [[n] for n in range(30)], [0, 10, 20, 30]
    first, second = plan._others(0), plan._others(1)
    assert len(first) == len(second) == expected
    assert all(n >= 10 for [n] in first) and not any(10 <= n < 20 for [n] in second)


def test_one_of_equal_keys_comes_to_stand_for_them_all():
    keys, values = drawn(15)
    part = first(made_up(keys[:, :5].repeat(1, 3, 1), values), 5)
    fitted = solver.fit_biases_and_values(part, 1e-6)
    torch.testing.assert_close(fitted.bias.exp(), torch.full((1, 5), 3.0), atol=1e-2, rtol=0)
    torch.testing.assert_close(fitted.values[0], values.view(3, 5, 16).mean(0), atol=1e-2, rtol=0)


def test_pruning_drops_a_twin_before_an_entry_that_has_none():
    keys, values = drawn(7)
    heads = made_up(*(torch.cat([part, part[:, :1]], 1) for part in (keys, values)))
    assert sorted(index % 7 for index in pruned([heads], 7)[0]) == list(range(7))


def test_the_head_whose_errors_cost_more_gets_the_entries_and_the_other_keeps_one():
    slight, grave = pruned([made_up(*drawn(10), scale) for scale in (1e-4, 1.0)], 9)
    assert (len(slight), len(grave)) == (1, 8)


def test_earlier_entries_keep_their_place_and_their_key():
    heads = first(made_up(*drawn(30)), 10)
    heads = replace(heads, new=heads.index >= 4)
    [left] = pruned([heads], 2)
    assert (left[:4], len(left)) == ([0, 1, 2, 3], 6)
    moved = descent.descend(heads, 12, 256, torch.bfloat16).keys
    torch.testing.assert_close(moved[:, :4], heads.keys[:, :4])
    assert (moved[:, 4:] - heads.keys[:, 4:]).abs().max() > 0.05


def test_a_descent_that_does_harm_is_undone(monkeypatch):
    monkeypatch.setattr(descent, "RATES", (100.0, 100.0))
    heads = first(made_up(*drawn(30)), 10)
    assert torch.equal(descent.descend(heads, 3, 256, torch.float32).keys, heads.keys)


def test_a_sample_takes_every_query_that_looks_something_up_and_its_weights_stand_for_all():
    peaks = torch.full((1, 6000), -5.0)
    peaks[0, ::100] = 0
    chosen, weights = targets._sample(peaks, *targets.draws(6000, 1000, peaks.device))
    assert len(set(chosen[0].tolist())) == 1000
    assert weights[chosen % 100 == 0].tolist() == [1] * 60
    assert float(weights.sum()) == pytest.approx(6000, rel=0.1)


def test_the_pool_hands_out_the_entries_in_use_and_puts_the_others_into_the_rest():
    keys, values = drawn(50)
    whole = made_up(keys, values)
    whole = replace(whole, bias=torch.zeros(1, 50).index_fill(1, torch.tensor([41]), 5.0))
    pool = Pool({name: getattr(whole, field)[0] for field, name in FITTED.items()}, [50])
    narrow = {name: targets.narrowed(getattr(whole.target, name), dtype) for name, dtype in targets.NARROW.items()}
    grids = {name: grid for name, (_, grid) in narrow.items()}
    stored = replace(whole.target, **{name: part for name, (part, _) in narrow.items()}, grids=grids)
    rows, columns, target = pool.split(stored, FORM, 32)
    target = target.heads(torch.tensor([0]))
    assert (rows.shape, int(rows[0, 0])) == ((1, 32), 41)
    part = replace(heads_of(target, FORM, columns["keys"], columns["values"]), bias=columns["bias"])
    torch.testing.assert_close(part.errors(), whole.errors(), rtol=0.01, atol=0)


def test_ranks_are_counted_within_each_group_over_all_stacks():
    scores = [torch.tensor([[5.0, 1], [2, 9]]), torch.tensor([[3.0, 7, 0]])]
    found = ranks(scores, [torch.tensor([0, 1]), torch.tensor([0])])
    assert [part.tolist() for part in found] == [[[1, 3], [1, 0]], [[2, 0, 4]]]


def test_segments_cover_the_context_and_stay_within_learned_positions():
    pipe = tiny_pipeline(tiny_model("gpt2", max_position_embeddings=256), tiny_tokenizer(template=False))
    for text in (TEXT, (TEXT * 2)[:280]):
        prefill = prefill_of(pipe, text)
        plan = Plan(prefill, 0, replace(MEDIUM, segment=100), gradients=True)
        with torch.no_grad():
            found = list(plan.segments())
        assert (plan.bounds[0], plan.bounds[-1]) == (0, BEYOND)
        assert len(found) > 1
        assert sum(one.scores[0].shape[1] for one in found) == len(prefill.token_ids)
        assert all(one.targets[0].heads(torch.arange(2)).output.isfinite().all() for one in found)
    assert synthetic_queries.room_after(prefill) < 30
