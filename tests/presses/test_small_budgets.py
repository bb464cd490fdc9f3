"""A press whose window would take its whole budget."""

import pytest

import kvpress_like as kv

from ..tiny import TEXT

WINDOWED = ["snapkv", "adakv_snapkv", "pyramidkv", "critical_snapkv", "merging_snapkv", "rerotation_snapkv", "chunkkv"]


def heads(context):
    return [head.tolist() for layer in context.layers for head in context.kept_positions(layer)]


@pytest.mark.parametrize("name", WINDOWED)
@pytest.mark.parametrize("budget", [24, 64, 66])
def test_the_sink_and_the_last_token_stay(pipe, name, budget):
    context = pipe.compress(TEXT, kv.make_press(name), budget=budget)
    assert context.n_entries == 6 * budget
    assert all(head[0] == 0 and head[-1] == context.n_tokens - 1 for head in heads(context))


@pytest.mark.parametrize(
    ("press", "options"),
    [
        (kv.RKVPress(), {"budget": 8}),
        (kv.SnapKVPress(), {"budget": 1}),
        (kv.SnapKVPress(), {"budget": 20, "prefill_chunk_size": 50}),
        (kv.BlockPress(kv.SnapKVPress(), 32), {"budget": 20}),
        (kv.SnapKVPress(), {"max_cache_bytes": 30_000}),
    ],
)
def test_other_windows_and_ways_to_read(pipe, press, options):
    assert all(head[0] == 0 for head in heads(pipe.compress(TEXT, press, **options)))


def test_the_window_is_half_of_the_budget_and_the_rest_is_chosen(pipe):
    small, _ = pipe.compress_many(TEXT, [kv.Variant(kv.SnapKVPress(), budget) for budget in (40, 100)])[0]
    scored = heads(pipe.compress(TEXT, kv.SnapKVPress(window_size=20), budget=36))
    for head, other in zip(heads(small), scored, strict=True):
        assert {0, 1, 2, 3, *other} <= {*head}


@pytest.mark.smol
def test_a_short_system_prompt_still_gets_an_answer(smol):
    system = "You help the customers of a bicycle shop. Returns are taken for 45 days, and the frame has a warranty."
    messages = [{"role": "system", "content": system * 3}, {"role": "user", "content": "Hello, my name is Ada."}]
    assert smol(messages, press=kv.make_press("adakv_snapkv", 0.5), max_new_tokens=4)["answer"].strip()
