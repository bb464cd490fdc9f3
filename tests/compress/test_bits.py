"""`bits` through the public calls."""

import copy
import pickle
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

import kvpress_like as kv
from kvpress_like.kv import file
from kvpress_like.kv.codes import Codes
from kvpress_like.kv.quantized import QuantizedEntries
from kvpress_like.model.cache import nbytes
from kvpress_like.presses.fitting import draft

from ..held import held_bytes
from ..model.families import family_model
from ..tiny import QUESTIONS, TEXT, tiny_model, tiny_pipeline

MORE = " The harbour master is called Ines, and her dog sleeps in the ticket office."
LONG = {"max_new_tokens": 70, "ignore_eos": True}
TOKEN = 3 * 2 * 32 * 4  # bytes, unrounded


def logprobs(pipe, context, question="Who?"):
    return torch.tensor(pipe.score(context, [" Marta keeps them"], question)[0]["logprobs"])


def widened(context):
    return replace(context, layers={i: entries.decoded() for i, entries in context.layers.items()})


def by_position(context, name):
    """The keys or values of the first head of the last layer."""
    entries = list(context.layers.values())[-1].decoded()
    return dict(zip(context.kept_positions(-1)[0].tolist(), getattr(entries, name).tolist(), strict=False))


def test_fewer_bits_take_less_memory_and_stray_further(pipe):
    contexts = [pipe.compress(TEXT, bits=bits) for bits in (None, 16, 8, (6, 4), 2)]
    sizes = [nbytes(list(context.layers.values())) for context in contexts]
    assert sizes == [context.compression["cache_bytes"] for context in contexts] == sorted(set(sizes), reverse=True)
    assert [context.compression.get("bits") for context in contexts] == [None, [16, 16], [8, 8], [6, 4], [2, 2]]
    assert len({context.compression["full_bytes"] for context in contexts}) == 1
    exact, _, *rounded = (logprobs(pipe, context) for context in contexts)
    errors = [float((one - exact).abs().mean()) for one in rounded]
    assert errors == sorted(errors)
    assert 0 < errors[0] < 0.05


@pytest.mark.parametrize("name", ["adakv_snapkv", "kvzip", "fitted", "rerotation_snapkv", "snap_think"])
def test_any_press_is_answered_from_its_codes(pipe, name, monkeypatch):
    context = pipe.compress(TEXT, kv.make_press(name, 0.6), bits=(6, 4), seed=0)
    assert context.n_entries == pipe.compress(TEXT, kv.make_press(name, 0.6), seed=0).n_entries
    expected = logprobs(pipe, widened(context))
    monkeypatch.delattr(Codes, "decoded")
    torch.testing.assert_close(logprobs(pipe, context), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("family", "dtype"), [("gemma2", "float32"), ("gpt_oss", "float32"), ("qwen2", "bfloat16")])
def test_windows_caps_sinks_and_half_precision(family, dtype):
    pipe = tiny_pipeline(copy.deepcopy(family_model(family)).to(getattr(torch, dtype)))
    exact, rounded = (pipe.extend(pipe.compress(TEXT, bits=bits), MORE) for bits in (None, 8))
    assert rounded.bits == (8, 8)
    torch.testing.assert_close(logprobs(pipe, rounded), logprobs(pipe, exact), atol=0.2, rtol=0)


def test_a_large_key_bias_costs_nothing():
    """Qwen2.5 has one, on the channels that RoPE turns slowest."""

    def error(bias):
        model = tiny_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias.data.view(2, 16)[:, [7, 15]] = bias
        pipe = tiny_pipeline(model)
        return (logprobs(pipe, pipe.compress(TEXT, bits=(5, 8))) - logprobs(pipe, pipe.compress(TEXT))).abs().mean()

    assert error(300.0) < 2 * error(0.0)


def test_contexts_of_different_widths_share_a_batch_and_speculate(pipe):
    items = [{"context": TEXT, "bits": bits} for bits in (None, 8, (4, 3))]
    options = {"question": "Who?", "max_new_tokens": 12, "logit_bias": {40: 6}}
    alone = [pipe(item, **options)["details"]["token_ids"] for item in items]
    together = pipe(items, prompt_lookup_num_tokens=4, **options)
    assert [one["details"]["token_ids"] for one in together] == alone
    assert [one["compression"].get("bits") for one in together] == [None, [8, 8], [4, 3]]


@pytest.mark.parametrize("bits", [(6, 4), (16, 3)])
def test_it_is_saved_and_pickled_as_codes(pipe, bits, tmp_path):
    context = pipe.compress(TEXT, kv.FittedPress(0.5), bits=bits)
    context.save(tmp_path / "saved")
    assert sum(one.nbytes for one in load_file(tmp_path / "saved").values()) == context.nbytes + 4 * context.n_tokens
    expected = pipe(context, questions=QUESTIONS, max_new_tokens=5)
    for again in (kv.CompressedContext.load(tmp_path / "saved"), pickle.loads(pickle.dumps(context))):
        assert pipe(again, questions=QUESTIONS, max_new_tokens=5) == expected
    half = tiny_pipeline(tiny_model().bfloat16())
    found = logprobs(half, kv.CompressedContext.load(tmp_path / "saved"))
    torch.testing.assert_close(found, logprobs(pipe, context), atol=0.3, rtol=0)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("1.keys.data", lambda part: part[:-1]),
        ("1.values.data", lambda part: part[:, :-1].contiguous()),
        ("1.keys.scales", lambda part: part.float()),
        ("1.values.anchors", lambda part: part[:1]),
        ("1.values.anchors", lambda part: None),
        ("1.positions", lambda part: part.long()),
    ],
)
def test_codes_that_do_not_match_their_header_are_refused_even_with_a_right_checksum(pipe, name, spoil, tmp_path):
    pipe.compress(TEXT, kv.KnormPress(0.5), bits=(6, 4)).save(path := tmp_path / "saved")
    tensors = {key: part.clone() for key, part in load_file(path).items()}
    with safe_open(path, "pt") as opened:
        metadata = opened.metadata()
    if (spoilt := spoil(tensors.pop(name))) is not None:
        tensors[name] = spoilt
    save_file(tensors, path, metadata | {"crc32": file._checksum(file.VERSION, metadata["context"], tensors)})
    with pytest.raises(ValueError, match="is damaged"):
        kv.CompressedContext.load(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"bits": 1}, "2 to 8"), ({"bits": (4, 4, 4)}, "or two"), ({"bits": 4, "cache": DynamicCache()}, "with cache=")],
)
def test_bad_bits_are_refused_before_the_prefill(pipe, options, message, monkeypatch):
    monkeypatch.setattr(pipe.engine.runner, "read", None)
    for call in (pipe, pipe.compress):
        with pytest.raises(ValueError, match=message):
            call(TEXT, **options)


def test_a_compressed_context_takes_bits_only_through_compress(pipe):
    with pytest.raises(ValueError, match="bits cannot apply"):
        pipe(pipe.compress(TEXT), "Who?", bits=4)


def test_a_context_keeps_its_bits_unless_fewer_are_given(pipe):
    context = pipe.compress(pipe.compress(TEXT), bits=(6, 4))
    assert context.layers[2].keys.data.equal(pipe.compress(TEXT, bits=(6, 4)).layers[2].keys.data)
    assert pipe.extend(context, MORE).bits == pipe.compress(context, kv.KnormPress(), budget=9).bits == (6, 4)
    assert pipe.extend(context, MORE, bits=3).bits == (3, 3)
    with pytest.warns(UserWarning, match="rounded to"):
        assert pipe.compress(context, bits=5).bits == (5, 4)
    assert tiny_pipeline(bits=8).compress(TEXT).bits == (8, 8)


@pytest.mark.parametrize("press", [None, kv.KnormPress(0.3), kv.KVzipPress(0.3)])
def test_entries_are_rounded_once_however_often_the_context_grows(pipe, press):
    first = pipe.compress(TEXT, press, bits=3)
    chat = pipe.chat(pipe.extend(first, MORE, prefill_chunk_size=20), max_new_tokens=5)
    for question in QUESTIONS:
        chat.ask(question)
    assert chat.context.bits == (3, 3)
    for name in ("keys", "values"):
        before, after = by_position(first, name), by_position(chat.context, name)
        assert len(survivors := before.keys() & after.keys()) > 20
        assert all(before[position] == pytest.approx(after[position], abs=1e-5) for position in survivors)


def test_chunks_are_rounded_as_they_are_read_and_one_layer_is_wide_at_a_time(pipe, monkeypatch):
    wide, counts, decoded = weakref.WeakSet(), [], QuantizedEntries.decoded

    def counted(entries):
        wide.add(result := decoded(entries))
        counts.append(len(wide))
        return result

    monkeypatch.setattr(QuantizedEntries, "decoded", counted)
    chunked = pipe.extend(pipe.compress(TEXT, bits=8, prefill_chunk_size=40), MORE)
    assert (len(counts) > 9, max(counts)) == (True, 1)
    exact = pipe.extend(pipe.compress(TEXT), MORE)
    torch.testing.assert_close(logprobs(pipe, chunked), logprobs(pipe, exact), atol=0.2, rtol=0)


def test_only_equal_widths_are_joined(pipe):
    exact, rounded = (pipe.join([pipe.compress(text, bits=bits) for text in (TEXT, MORE)]) for bits in (None, 8))
    assert rounded.bits == (8, 8)
    torch.testing.assert_close(logprobs(pipe, rounded), logprobs(pipe, exact), atol=0.2, rtol=0)
    for other in (None, 4):
        with pytest.raises(ValueError, match="differ in their bits"):
            pipe.join([rounded, pipe.compress(MORE, bits=other)])


@pytest.mark.parametrize("name", ["snapkv", "kvzip", "fitted", "rerotation_snapkv"])
def test_a_ceiling_holds_more_entries_in_fewer_bits(pipe, name):
    options = {"press": kv.make_press(name), "max_cache_bytes": 30 * TOKEN, "seed": 0}
    exact, rounded = (pipe.compress(TEXT * 2, bits=bits, **options) for bits in (None, 4))
    assert 0.9 * 30 * TOKEN < rounded.nbytes <= 30 * TOKEN
    assert rounded.n_entries > 3 * exact.n_entries
    with held_bytes() as held:
        details = pipe(TEXT, "Who?", bits=4, **options, **LONG)["details"]
    assert len(details["token_ids"]) == 70
    assert details["peak_cache_bytes"] <= max(held) <= 30 * TOKEN


def test_a_decode_time_press_keeps_the_bits(pipe):
    press = kv.DecodingPress(kv.KnormPress(), 10, 20)
    exact, rounded = (pipe(TEXT, "Who?", press=press, bits=bits, **LONG)["details"] for bits in (None, 4))
    assert rounded["final_cache_bytes"] < exact["final_cache_bytes"] - 10 * TOKEN


def test_a_size_alone_gives_up_bits_first_and_then_entries(pipe):
    full, shares = pipe.compress(TEXT * 4).nbytes, (1, 0.5, 0.25, 0.1, 0.024)
    reports = [pipe.compress(TEXT * 4, max_cache_bytes=int(full * share)).compression for share in shares]
    assert [one.get("chosen_bits") for one in reports] == [None, [8, 8], [6, 4], [6, 4], [4, 4]]
    assert [one.get("chosen_ratio", 0) > 0 for one in reports] == [False, False, False, True, True]
    assert reports[3]["chosen_press"] == "FittedPress"
    assert 0.09 * full < reports[3]["cache_bytes"] <= 0.1 * full
    assert pipe.compress(TEXT, kv.KnormPress(), max_cache_bytes=full // 8).bits is None
    assert pipe.compress(TEXT, bits=8, max_cache_bytes=full // 40).bits == (8, 8)


def test_the_choice_follows_a_context_that_grows(pipe, tmp_path):
    pipe.compress(TEXT[:30], max_cache_bytes=60 * TOKEN).save(tmp_path / "saved")
    context, widths = kv.CompressedContext.load(tmp_path / "saved"), []
    chat = pipe.chat(context, max_new_tokens=20, ignore_eos=True)
    for _ in range(5):
        widths.append(context.bits)
        context = pipe.extend(context, MORE)
        assert max(context.nbytes, chat.ask("Who?")["details"]["peak_cache_bytes"]) <= 60 * TOKEN
    assert list(dict.fromkeys(widths)) == [None, (8, 8), (6, 4)]
    assert chat.context.bits == (6, 4)


def test_one_fit_serves_all_fine_widths_and_coarse_keys_are_fitted_as_they_are_stored(pipe, monkeypatch):
    fits, begin = [], kv.FittedPress._begin
    monkeypatch.setattr(kv.FittedPress, "_begin", lambda *given: fits.append(None) or begin(*given))
    variants = [kv.Variant(kv.FittedPress(0.7), bits=bits) for bits in (None, 8, (2, 8))]
    exact, wide, refitted = (context for context, _ in pipe.compress_many(TEXT, variants, seed=0))
    assert (len(fits), exact.bits, wide.bits) == (2, None, (8, 8))
    rounded = pipe.compress(exact, bits=(2, 8))
    fitted, finished = [], draft.with_key_codes
    monkeypatch.setattr(draft, "with_key_codes", lambda *given: fitted.append(given[0]) or finished(*given))
    alone = pipe.compress(TEXT, kv.FittedPress(0.7), bits=(2, 8))
    for ours, plain, meant in zip(alone.layers.values(), rounded.layers.values(), fitted[0].layers, strict=True):
        torch.testing.assert_close(ours.decoded().keys, meant.keys, atol=0.05, rtol=0)
        assert ours.positions.equal(plain.positions)

    def divergence(context):
        rows = [
            (list(exact.token_ids[start : start + 4]), exact.token_ids[start + 4 : start + 30]) for start in (9, 60, 99)
        ]
        p, q = (
            torch.cat(pipe.engine.logprobs([(one, *row) for row in rows])) for one in (pipe.compress(TEXT), context)
        )
        return (p.exp() * (p - q)).sum(1).mean()

    assert divergence(refitted) < divergence(rounded)


def test_auto_press_measures_the_rounded_entries(pipe):
    press = kv.AutoPress(0.03, kv.KVzipPress(), n_probes=2, probe_length=3)
    exact, rounded = (pipe.compress(TEXT, press, bits=bits).report for bits in (None, 6))
    assert exact["tried"][0]["kl"] != rounded["tried"][0]["kl"]
    assert rounded["probe_kl"] <= 0.03
    with pytest.warns(UserWarning, match="bits alone give a KL"):
        context = pipe.compress(TEXT, press, bits=2)
    assert (context.report["chosen_ratio"], context.report["probe_kl"] <= 0.03) == (0, True)
    assert list(context.bits) == context.report["chosen_bits"] > [2, 2]
