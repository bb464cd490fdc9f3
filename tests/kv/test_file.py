from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import kvpress_like as kv
from kvpress_like.kv import file as storage

from ..tiny import QUESTIONS, TEXT, tiny_model, tiny_pipeline


@pytest.fixture
def saved(pipe, tmp_path):
    path = tmp_path / "ferry.safetensors"
    pipe.compress(TEXT, press=kv.KVzipPress(0.9)).save(path)
    return path


def test_a_loaded_context_answers_the_same_in_another_pipeline(pipe, saved):
    expected = pipe(TEXT, questions=QUESTIONS, press=kv.KVzipPress(0.9), max_new_tokens=8)
    assert tiny_pipeline()(kv.CompressedContext.load(saved), questions=QUESTIONS, max_new_tokens=8) == expected


def test_it_opens_in_the_same_model_in_another_dtype(saved):
    out = tiny_pipeline(tiny_model().bfloat16())(kv.CompressedContext.load(saved), max_new_tokens=2, ignore_eos=True)
    assert len(out["details"]["token_ids"]) == 2


def test_a_file_of_format_version_1_opens_whole():
    context = kv.CompressedContext.load(Path(__file__).with_name("context_v1.safetensors"))
    assert (context.n_tokens, context.n_entries, context.next_position) == (18, 30, 18)
    assert [kept.tolist() for kept in context.kept_positions(2)] == [[0, 1, 2, 3, 17]] * 2
    assert context.closing == "<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("model", "cause"), [({"seed": 1}, "weights differ"), ({"num_hidden_layers": 2}, "layers is 3")]
)
def test_another_models_file_is_refused_by_name(saved, model, cause):
    with pytest.raises(ValueError, match=rf"ferry\.safetensors was made by another model.*{cause}"):
        tiny_pipeline(tiny_model(**model))(kv.CompressedContext.load(saved))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-5], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
    ],
)
def test_a_spoilt_file_is_refused_by_name(saved, spoil, cause):
    saved.write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(ValueError, match=rf"ferry\.safetensors is {cause}"):
        kv.CompressedContext.load(saved)


def test_other_formats_and_versions_are_refused(saved, tmp_path):
    other = tmp_path / "other"
    with safe_open(saved, "pt") as file:
        save_file(load_file(saved), other, file.metadata() | {"version": "99"})
    with pytest.raises(ValueError, match="format version 99"):
        kv.CompressedContext.load(other)
    save_file({"weight": torch.zeros(1)}, other)
    with pytest.raises(ValueError, match="not a saved context"):
        kv.CompressedContext.load(other)


def test_a_failed_save_leaves_the_old_file_and_no_other(pipe, saved, monkeypatch):
    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(storage, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        pipe.compress("Other.").save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize(
    ("old", "new"), [(b'"0.positions"', b'"0.positionr"'), (b'"F32"', b'"I32"'), (b'"I32"', b'"F32"')]
)
def test_a_damaged_name_or_dtype_is_refused(saved, version, old, new):
    data = (saved if version == 3 else Path(__file__).with_name("context_v1.safetensors")).read_bytes()
    assert old in data
    saved.write_bytes(data.replace(old, new, 1))
    with pytest.raises(ValueError, match="is damaged"):
        kv.CompressedContext.load(saved)


def test_no_flipped_bit_in_the_header_changes_the_context_unnoticed(pipe, tmp_path):
    path, context = tmp_path / "saved", pipe.compress(TEXT[:20], press=kv.FittedPress(0.5), seed=0)
    context = replace(
        context, model=replace(context.model, samples={}, whole=None), template={"kept": ["as", "it", "is"]}
    )
    context.save(path)
    data = path.read_bytes()
    assert kv.CompressedContext.load(path).template == context.template
    for at in range(8 + len(data[8 : 8 + int.from_bytes(data[:8], "little")].rstrip())):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 3]) + data[at + 1 :])
        with pytest.raises(ValueError, match="saved"):
            kv.CompressedContext.load(path)
