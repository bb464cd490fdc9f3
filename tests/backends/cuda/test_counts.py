"""What a decode step costs the host: the operators that it launches, and the times that it waits for a card."""

import pytest
import torch

import kvpress_like as kv
from kvpress_like.engine.request import Request
from kvpress_like.engine.sampling import choose

from ...engine.scripted import END, PIECES, A, B, Case
from ...tiny import TEXT, tiny_model
from .layouts import PRETENDING, pipeline_on
from .pretend import pretend_cards

pytestmark = PRETENDING
CHOOSING = 5  # operators of a greedy choice
A_LAYER, OTHERS = 42, 36  # upper bounds without a graph, with room for changes in Transformers' Llama


def one_step(layout, n_rows, n_layers=2, hooked=False):
    """The operators and the waits of a step in the middle of an answer, from its plan to its tokens."""
    pytest.importorskip("triton")
    model = tiny_model(num_hidden_layers=n_layers)
    if hooked:
        model.model.norm.register_forward_hook(lambda *_: None)
    with pretend_cards("skipped") as cards:
        pipe = pipeline_on(layout, model)
        contexts = [pipe.compress(text, kv.AdaKVPress(kv.KnormPress(0.5))) for text in (TEXT[:20], TEXT[20:50])]
        scheduler, options = pipe.engine.scheduler(), pipe.engine.sampling_params({"eos_token_id": []})
        scheduler.submit(Request(contexts[row % 2], [50, 60], options) for row in range(n_rows))
        steps = scheduler.run()
        for _ in range(3):  # the admission, the questions, and the first single tokens
            next(steps)
        cards.clear()
        next(steps)
    return cards.operators, cards.waits


@pytest.mark.parametrize("n_rows", [1, 7])
def test_a_step_in_a_graph_is_a_copy_a_replay_and_the_choice(n_rows):
    operators, waits = one_step([1], n_rows)
    assert (operators["graph"], operators["attend_shares"]) == (1, 0)
    reordering = 2 if n_rows > 2 else 0  # rows of two contexts alternate
    assert operators.total() == 3 + reordering + CHOOSING
    assert waits.total() == 1, waits


@pytest.mark.parametrize(("layout", "hooked"), [([1], True), ([0, 1], False)], ids=["one card", "two cards"])
def test_a_step_without_a_graph_grows_only_with_the_layers_and_waits_once(layout, hooked):
    few, many, deep = (one_step(layout, *sizes, hooked) for sizes in [(3, 2), (16, 2), (3, 3)])
    assert few == many
    assert few[0]["attend_shares"] == few[0]["merge_shares"] == 2
    assert 0 < deep[0].total() - few[0].total() <= A_LAYER
    assert few[0].total() <= 2 * A_LAYER + OTHERS
    assert few[1].total() == deep[1].total() == 1, few[1]


SAMPLE = {"do_sample": True}
EVERYTHING = SAMPLE | {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.2}
CHOICES = {
    "greedy": [{}],
    "EOS masks": [{"ignore_eos": True}, {"min_new_tokens": 3, "stop_token_ids": [END]}],
    "temperature": [SAMPLE | {"temperature": 0.5}, SAMPLE | {"temperature": 2.0}],
    "top-k": [SAMPLE | {"top_k": 2}, SAMPLE | {"top_k": 5}],
    "top-p": [SAMPLE | {"top_p": 0.5}, SAMPLE | {"top_p": 0.9}],
    "min-p": [SAMPLE | {"min_p": 0.1}, SAMPLE | {"min_p": 0.3}],
    "repetition penalty": [{"repetition_penalty": 1.1}, {"repetition_penalty": 1.5}],
    "all at once": [{}, EVERYTHING | {"ignore_eos": True}],
}


def choosing(kinds, n_rows, draft=()):
    rows = [Case([A], kinds[i % len(kinds)], context=(A, B)).row() for i in range(n_rows)]
    for row in rows:
        row.draft = list(draft)
    with pretend_cards() as cards:
        logits = torch.randn(n_rows * (1 + len(draft)), len(PIECES), device="cuda:1")
        cards.clear()
        choose(rows, logits)
    return cards.operators, cards.waits.total()


@pytest.mark.parametrize("name", CHOICES)
def test_choosing_costs_the_same_for_any_number_of_rows_and_drafts(name):
    operators, waits = choosing(CHOICES[name], 2)
    assert choosing(CHOICES[name], 40) == choosing(CHOICES[name], 6, [A, B, A]) == (operators, waits)
    assert waits == 1
    assert operators.total() <= (CHOOSING if name == "greedy" else 70)
