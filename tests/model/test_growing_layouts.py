"""Latents, shared layers and pressed windows under a ceiling, and in contexts that grow."""

import warnings
from dataclasses import replace

import pytest

import kvpress_like as kv
from kvpress_like.backends.reference import ReferenceBackend
from kvpress_like.compress.options import PrefillOptions
from kvpress_like.compress.source import Source
from kvpress_like.inputs.prompts import ContextPrompt

from ..compat.test_cache import ask
from ..held import held_bytes
from ..tiny import TEXT
from .test_layouts import EXPANDED, HEAD_WISE, LONG, SNAPKV, expanding, pipeline_of, press_of

NAMES = ["deepseek_v3", "gemma4_text", "mistral"]
FIRST, SECOND = TEXT[:130], TEXT[130:]


def n_heads(context):
    return len(context.kept_positions(0))


@pytest.mark.parametrize("name", NAMES)
def test_a_row_and_a_chat_keep_to_a_ceiling(name):
    pipe, press = pipeline_of(name), press_of(name).with_ratio(0.0)
    ceiling = pipe.compress(TEXT).nbytes // 2
    with held_bytes() as held, warnings.catch_warnings(action="error"):
        details = pipe(TEXT, "Who?", press=press, max_cache_bytes=ceiling, max_new_tokens=30, ignore_eos=True)[
            "details"
        ]
        chat = pipe.chat(TEXT, press=press, max_cache_bytes=ceiling, max_new_tokens=3)
        for question in ("Who?", "Where?"):
            chat.ask(question)
    assert 0.8 * ceiling < details["peak_cache_bytes"] <= max(held) <= ceiling
    assert 0.4 * ceiling < chat.context.nbytes <= ceiling


@pytest.mark.parametrize("name", NAMES)
def test_a_chats_folded_turn_is_what_reading_it_gives(name):
    """The tail that the kernel has written, against the same tokens read onto the pressed context."""
    pipe = pipeline_of(name)
    context = pipe.compress(TEXT, press=press_of(name))
    chat = pipe.chat(context, press=None, max_new_tokens=4)
    chat.ask("Who?")
    turn = ContextPrompt(chat.context.token_ids[context.n_tokens :], "")
    read = pipe.engine.read(Source(turn, kv.Variant(), PrefillOptions(), context))
    read = replace(read, closing=chat.context.closing, template=chat.context.template)
    assert read.n_entries == chat.context.n_entries
    assert ask(pipe, read) == pytest.approx(ask(pipe, chat.context), abs=2e-4)


@pytest.mark.parametrize("name", NAMES)
def test_extending_with_no_press_equals_reading_it_whole(name):
    pipe = pipeline_of(name)
    grown, whole = pipe.extend(pipe.compress(FIRST), SECOND), pipe.compress(TEXT)
    assert (grown.token_ids, grown.nbytes) == (whole.token_ids, whole.nbytes)
    assert ask(pipe, grown) == pytest.approx(ask(pipe, whole), abs=2e-4)


@pytest.mark.parametrize("press", ["snapkv", "kvzip"])
def test_a_ratio_refers_to_the_window_however_the_text_is_read(press):
    pipe, press = pipeline_of("mistral"), kv.make_press(press, 0.75, sliding_windows=True)
    ways = (
        pipe.compress(TEXT * 2, press=press, prefill_chunk_size=150),
        pipe.extend(pipe.compress(TEXT, press=press), TEXT),
        pipe.compress(pipe.compress(TEXT * 2), press=press),
    )
    assert [context.n_entries / 6 for context in ways] == pytest.approx([LONG / 4] * 3, abs=1.5)


def test_pressing_a_window_again_scores_by_the_queries_of_the_first_reading():
    pipe, press = pipeline_of("mistral"), kv.SlidingWindowPress(SNAPKV)
    text = TEXT[:90]  # which the window holds whole, as the queries need
    once, later = pipe.compress(text, press=press), pipe.compress(pipe.compress(text), press=press)
    assert ask(pipe, later) == pytest.approx(ask(pipe, once), abs=2e-4)


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_text"])
def test_joining_moves_the_keys(name):
    """The first layer's entries depend on their own token and position alone."""
    pipe = pipeline_of(name)
    joined, whole = pipe.join([pipe.compress(FIRST), pipe.compress(SECOND)]), pipe.compress(TEXT)
    assert (joined.token_ids, list(joined.layers)) == (whole.token_ids, list(whole.layers))
    assert joined.layers[0].keys.allclose(whole.layers[0].keys, atol=1e-3)


def test_joined_windows_keep_their_gaps():
    pipe, press = pipeline_of("mistral"), kv.SlidingWindowPress(kv.StreamingLLMPress(0.5, n_sink=0))
    joined = pipe.join([pipe.compress(text, press=press) for text in (FIRST, SECOND)])
    ages, positions = joined.layers[0].ages(), joined.layers[0].original_positions()
    assert ages.equal(joined.n_tokens - positions)
    assert len(ages) / 2 < ages.max() < LONG


def test_a_ceiling_with_no_press_keeps_latents():
    with warnings.catch_warnings(action="error"):
        context = pipeline_of("deepseek_v3").compress(TEXT, max_cache_bytes=8000)
    assert (n_heads(context), context.nbytes) == (1, pytest.approx(7500, abs=500))


@expanding
def test_a_context_is_expanded_when_it_has_to_be_and_stays_so():
    pipe = pipeline_of("deepseek_v3")
    latent = pipe.compress(FIRST)
    with pytest.warns(UserWarning, match=EXPANDED):
        expanded = pipe.compress(latent, press=HEAD_WISE)
    assert ask(pipe, expanded) == pytest.approx(ask(pipe, pipe.compress(FIRST, press=HEAD_WISE)), abs=2e-4)
    assert n_heads(pipe.extend(expanded, SECOND, press=SNAPKV)) == n_heads(pipe.join([latent, expanded])) == 4
    for context, press in ((expanded, SNAPKV), (latent, HEAD_WISE)):
        ceiling, press = expanded.nbytes // 2, press.with_ratio(0.0)
        with held_bytes() as held:
            pipe(context, "Who?", press=press, max_cache_bytes=ceiling, max_new_tokens=12, ignore_eos=True)
        assert max(held) <= ceiling


@pytest.mark.parametrize("name", NAMES)
def test_the_backends_attend_to_codes_as_to_what_they_stand_for(name, monkeypatch):
    pipe = pipeline_of(name)
    coded = pipe.extend(pipe.compress(FIRST, press=press_of(name), bits=(6, 5)), SECOND)
    assert coded.nbytes < 0.2 * coded.compression["full_bytes"]
    decoded = replace(coded, layers={i: entries.decoded() for i, entries in coded.layers.items()})
    expected = pytest.approx(ask(pipe, decoded), abs=1e-3)
    assert ask(pipe, coded) == expected
    monkeypatch.setattr(pipe.engine, "backend", ReferenceBackend(pipe.engine.runner))
    assert ask(pipe, coded) == expected
