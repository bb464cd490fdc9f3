"""The kernels get only tensors that were checked, and only where they lie now."""

import copy
import json
import pickle
from dataclasses import dataclass, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import kvpress_like as kv
from kvpress_like.kv import file as storage
from kvpress_like.press import Needs

from ...tiny import TEXT, tiny_pipeline

ASK = {"question": "Who?", "max_new_tokens": 4, "eos_token_id": []}


def tensors_of(context):
    for entries in context.layers.values():
        for side in (entries.keys, entries.values):
            yield from [side] if entries.bits is None else [side.data, side.scales, side.anchors]


def moved(tensor):
    """To other memory. The old is spoilt, as freed memory would be."""
    old, tensor.data = tensor.data, tensor.data.clone()
    old.fill_(77)


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, moved])
@pytest.mark.parametrize("bits", [None, 4])
def test_a_context_that_has_moved_gives_the_same_answer(pipe, move, bits):
    context = pipe.compress(TEXT, kv.KnormPress(0.5), bits=bits)
    before = pipe(context, **ASK)
    for tensor in tensors_of(context):
        move(tensor)
    pipe.compress(TEXT[::-1])
    assert pipe(context, **ASK) == before


def test_sending_a_context_leaves_its_memory_alone(pipe):
    context = pipe.compress(TEXT[:30], bits=4)
    before, addresses = pipe(context, **ASK), [one.data_ptr() for one in tensors_of(context)]
    for other in (pickle.loads(ForkingPickler.dumps(context)), copy.deepcopy(context)):
        assert pipe(other, **ASK) == before
    assert [one.data_ptr() for one in tensors_of(context)] == addresses


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, moved])
def test_weights_may_move_in_the_middle_of_a_stream(move):
    pipe = tiny_pipeline()
    ask = ASK | {"max_new_tokens": 16}
    before, stream = pipe(TEXT, **ask)["details"], pipe.stream(TEXT, **ask)
    next(stream)
    for weight in pipe.model.parameters():
        move(weight)
    assert list(stream)
    assert stream.result["details"]["logprobs"] == pytest.approx(before["logprobs"], abs=1e-4)


def test_a_weight_that_pytorch_broadcasts_stays_out_of_the_kernel():
    pipe = tiny_pipeline()
    before = pipe(TEXT, **ASK)["details"]["logprobs"]
    pipe.model.model.norm.weight.data = torch.ones(1)
    assert pipe(TEXT, **ASK)["details"]["logprobs"] == pytest.approx(before, abs=1e-4)


SPOILT = {
    "hollow": lambda e: replace(e, keys=e.keys[..., None][..., :0], values=e.values[..., None][..., :0]),
    "short values": lambda e: replace(e, values=e.values[:3]),
    "narrow keys": lambda e: replace(e, keys=e.keys[:, :8]),
    "long heads": lambda e: replace(e, lengths=(10**6, 10**6)),
    "negative head": lambda e: replace(e, lengths=(-1, len(e.keys) + 1)),
    "one head": lambda e: replace(e, lengths=(len(e.keys),)),
    "short bias": lambda e: replace(e, bias=torch.zeros(1)),
    "hollow bias": lambda e: replace(e, bias=torch.zeros(len(e.keys), 0)),
    "short positions": lambda e: replace(e, positions=torch.zeros(2, dtype=torch.int32)),
    "hollow places": lambda e: replace(e, marks={"place": torch.zeros(len(e.keys), 0, dtype=torch.int32)}),
}


@dataclass
class Spoiling(kv.BasePress):
    spoil: Any = None
    own_needs = Needs.CONTEXT

    def press_context(self, prefill):
        return prefill.with_layers({0: self.spoil(prefill.layers[0])})


@pytest.mark.parametrize("name", SPOILT)
def test_wrong_shapes_are_refused_from_a_press_a_value_and_a_file(pipe, name, tmp_path):
    context = pipe.compress(TEXT[:20])
    context = replace(context, layers={**context.layers, 0: SPOILT[name](context.layers[0])})
    with pytest.raises(ValueError, match="layer 0 have the wrong shape"):
        pipe(TEXT[:20], press=Spoiling(SPOILT[name]), **ASK)
    with pytest.raises(ValueError, match="layer 0 have the wrong shape"):
        pipe(context, **ASK)
    whole = {i: entries.map(torch.Tensor.contiguous) for i, entries in context.layers.items()}
    replace(context, layers=whole).save(tmp_path / "saved")
    with pytest.raises(ValueError, match=r"saved (is damaged|was made by another model)"):
        pipe(kv.CompressedContext.load(tmp_path / "saved"), **ASK)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda header, tensors: tensors.update({"0.keys.anchors": torch.tensor(1.0)}),
        lambda header, tensors: tensors.update({"0.values.scales": tensors["0.values.scales"][:2].clone()}),
        lambda header, tensors: tensors["token_ids"].fill_(-1),
        lambda header, tensors: tensors["token_ids"].fill_(10**6),
        lambda header, tensors: header.update(next_position=-5),
        lambda header, tensors: header.update(layers=[[0, "many", 1]]),
        lambda header, tensors: header.update(state=[[0, ["conv"]]]),
        lambda header, tensors: header["model_weights"].update(tensors={"x": [1]}),
    ],
)
def test_a_file_with_a_true_checksum_is_checked_all_the_same(pipe, spoil, tmp_path):
    pipe.compress(TEXT[:20], bits=4).save(path := tmp_path / "saved")
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), {name: one.clone() for name, one in load_file(path).items()}
    spoil(header := json.loads(metadata["context"]), tensors)
    text = json.dumps(header)
    save_file(tensors, path, metadata | {"context": text, "crc32": storage._checksum(3, text, tensors)})
    with pytest.raises(ValueError, match=r"saved (is damaged|.*outside the vocabulary)"):
        pipe(kv.CompressedContext.load(path), **ASK)
