"""Contexts share their segments, and behave as if they did not."""

import pickle
from dataclasses import replace

import pytest
import torch

import kvpress_like as kv
from kvpress_like.backends.reference import ReferenceBackend
from kvpress_like.engine.batch import Batch
from kvpress_like.engine.step import StepInput
from kvpress_like.kv.segments import MOST_SEGMENTS

from ..model.families import family_model
from ..tiny import TEXT, tiny_pipeline

DOCUMENT = TEXT * 4
MORE = " The harbour master is called Ines, and her dog sleeps in the ticket office."


def held(*contexts):
    """The bytes of the storages that the contexts' keys and values keep alive."""
    parts = [part for context in contexts for number in context.layers for part in context.layers.parts(number)]
    sides = [side.data if part.bits else side for part in parts for side in (part.keys, part.values)]
    return sum({side.data_ptr(): side.untyped_storage().nbytes() for side in sides}.values())


def logits(backend, context):
    with torch.inference_mode():
        return Batch(backend).step([StepInput(0, context, 0, [40, 50, 60], 3)])


def whole(context):
    """In one piece, and so on the path that copies."""
    return replace(context, layers=dict(context.layers))


def test_twenty_chats_hold_one_document(pipe):
    document = pipe.compress(TEXT * 10)
    chats = [pipe.chat(document, max_new_tokens=2) for _ in range(20)]
    for number, chat in enumerate(chats):
        chat.ask(f"{number}?")
    assert held(document, *(chat.context for chat in chats)) < 2 * held(document)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"bits": (4, 3)}),
        ("llama", {"bits": 16}),
        ("llama", {"press": kv.AdaKVPress(kv.SnapKVPress(0.3)), "bits": 8}),
        ("llama", {"press": kv.KeyRerotationPress(kv.KnormPress(0.3))}),
        ("gemma2", {"bits": 8}),
        ("deepseek_v3", {}),
        ("lfm2", {}),
    ],
    ids=repr,
)
def test_segments_answer_as_one_piece_and_as_their_file(family, options, tmp_path):
    pipe = tiny_pipeline(family_model(family))
    context = copied = document = pipe.compress(DOCUMENT, **options)
    for text in (MORE * 2, MORE, " a", " b"):
        context, copied = (pipe.extend(one, text, press=None) for one in (context, whole(copied)))
    assert len(context.layers.segments) == 4 and context.layers.segments[0] is document.layers.segments[0]
    context.save(tmp_path / "saved")
    backend = pipe.engine.backend
    found, loaded = logits(backend, context), pipe.engine.adopt(kv.CompressedContext.load(tmp_path / "saved"))
    for other in (loaded, pickle.loads(pickle.dumps(context)), *([] if "bits" in options else [copied])):
        torch.testing.assert_close(logits(backend, other), found, atol=1e-3, rtol=0)
        for number in context.layers:
            assert all(map(torch.equal, other.kept_positions(number), context.kept_positions(number)))
    torch.testing.assert_close(logits(ReferenceBackend(backend.runner), context), found, atol=1e-3, rtol=0)
    assert loaded.n_entries == context.n_entries and 0.9 < loaded.nbytes / context.nbytes < 1.01  # codes have anchors


def test_merging_keeps_few_segments_and_every_code(pipe):
    context = document = pipe.compress(DOCUMENT, bits=4)
    for _ in range(24):
        before, context = context.layers[1].decoded(), pipe.extend(context, MORE[:36])
        after = context.layers[1].decoded().between(0, before.next_position)
        torch.testing.assert_close((after.keys, after.values), (before.keys, before.values), atol=1e-5, rtol=0)
        assert len(context.layers.segments) <= MOST_SEGMENTS
    assert context.layers.segments[0] is document.layers.segments[0]
    exact = pipe.compress(DOCUMENT + MORE[:36] * 24).layers[0].values
    assert (context.layers[0].decoded().values - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize("options", [{"max_cache_bytes": "10MB"}, {"press": kv.SnapKVPress(), "budget": 900}], ids=repr)
def test_a_size_that_evicts_nothing_shares_too(pipe, options):
    document = pipe.compress(DOCUMENT, **options)
    longer = pipe.extend(document, MORE)
    chat = pipe.chat(longer, max_new_tokens=2)
    chat.ask("Who?")
    assert held(document, longer, chat.context) < 1.2 * held(chat.context)


@pytest.mark.parametrize("options", [{}, {"press": kv.KnormPress(0.3), "bits": 8}], ids=repr)
def test_a_join_shares_its_first_context(pipe, options):
    first, second = (pipe.compress(text, **options) for text in (DOCUMENT, MORE))
    joined, copied = pipe.join([first, second]), pipe.join([whole(first), second])
    assert held(first, joined) == held(joined)
    assert joined.layers[1].decoded().keys.allclose(copied.layers[1].decoded().keys, atol=0.1 if options else 0)
    assert all(map(torch.equal, joined.kept_positions(1), copied.kept_positions(1)))


@pytest.mark.parametrize("options", [{}, {"press": kv.AdaKVPress(kv.KnormPress(0.3)), "bits": 4}], ids=repr)
def test_cuts_share_what_they_can(pipe, options):
    document = pipe.compress(DOCUMENT, **options)
    context, end = pipe.extend(document, MORE, press=None), document.n_tokens
    cuts = {
        count: pipe.engine.rewound(context, count, None) for count in (end + 9, end, end - 30, end - 35, end - 3, 9)
    }
    for count, cut in cuts.items():
        found, expected = cut.layers[2].decoded(), context.layers[2].decoded().between(0, count)
        torch.testing.assert_close(found.keys, expected.keys, atol=1e-5, rtol=0)
        assert (
            found.original_positions().equal(expected.positions) and found.next_position == cut.next_position == count
        )
        assert logits(pipe.engine.backend, cut).allclose(logits(pipe.engine.backend, whole(cut)), atol=1e-3)
    assert held(context, cuts[end], cuts[end + 9]) < 1.05 * held(context)
    assert held(context, *cuts.values()) < 2.1 * held(context)
