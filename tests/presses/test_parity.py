"""Outputs recorded from kvpress 0.5.5 on SmolLM2-135M-Instruct."""

import ast
import copy
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch

import kvpress_like as kv

from ..tiny import tiny_pipeline

pytestmark = pytest.mark.smol

RECORDED = json.loads((Path(__file__).parents[1] / "parity_cases.json").read_text())
CASES = {case["id"]: case for case in RECORDED["cases"]}
SWAPS = 1  # where `near_tie`, rounding may swap this many entries of a head at the cut-off


def build(node):
    """The press that a case's expression describes."""
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return getattr(kv, name)(*map(build, node.args), **{word.arg: build(word.value) for word in node.keywords})
        case ast.List():
            return [build(item) for item in node.elts]
        case ast.BinOp(op=ast.Add()):
            return build(node.left) + build(node.right)
        case ast.BinOp(op=ast.Mult()):
            return build(node.left) * build(node.right)
    return ast.literal_eval(node)


@dataclass
class Watched(kv.BasePress):
    """Notes what a decode-time press holds after its latest step."""

    press: kv.BasePress
    held: dict = field(default_factory=dict)

    def apply(self, layer):
        return layer

    def press_step(self, layer, state):
        layer = self.press.press_step(layer, state)
        self.held[layer.site.index] = [row[:n] for row, n in zip(layer.positions, layer.lengths, strict=True)]
        return layer


@pytest.fixture(scope="module")
def outcomes(smol):
    """For each case, its context and its answer, from two prefills and one batch."""
    pipe = tiny_pipeline(smol.model, copy.deepcopy(smol.tokenizer))
    text, question = RECORDED["context"], RECORDED["question"]
    presses = {name: build(ast.parse(case["press"], mode="eval").body) for name, case in CASES.items()}
    plain = [name for name, case in CASES.items() if not case.get("finch_input")]
    pressed = pipe.compress_many(text, [kv.Variant(presses[name]) for name in plain])
    contexts = {name: context for name, (context, _) in zip(plain, pressed, strict=True)}
    for name in CASES.keys() - plain:
        # A token that the model has already, since other tests share it and it must not be resized.
        presses[name].update_model_and_tokenizer(pipe.model, pipe.tokenizer, "<file_sep>")
        contexts[name] = pipe.compress(text + presses[name].delimiter_token + question, presses[name])
    for name, context in contexts.items():
        if context.decode_press is not None:
            contexts[name] = replace(context, decode_press=Watched(context.decode_press))
    rows = [
        {
            "context": contexts[name],
            "question": question if name in plain else "",
            "max_new_tokens": case["max_new_tokens"],
        }
        for name, case in CASES.items()
    ]
    return {
        name: (contexts[name], result) for name, result in zip(CASES, pipe(rows, batch_size=len(rows)), strict=True)
    }


def assert_same_bits(found, masks, swaps=0):
    for indices, mask in zip(found, masks, strict=True):
        bits = sum(1 << i for i in indices.tolist())
        assert bits.bit_count() == int(mask, 16).bit_count()
        assert (bits ^ int(mask, 16)).bit_count() <= 2 * swaps


def test_there_are_forty_cases():
    assert len(CASES) == 40


@pytest.mark.parametrize("name", CASES)
def test_the_same_entries_stay(outcomes, name):
    case, (context, _) = CASES[name], outcomes[name]
    assert (context.n_tokens, context.n_entries) == (case["context_tokens"], case["kept_total"])
    for layer, masks in case["kept"].items():
        assert_same_bits(context.kept_positions(int(layer)), masks, SWAPS if case.get("near_tie") else 0)
    for layer, masks in case.get("final_kept", {}).items():
        assert_same_bits(context.decode_press.held[int(layer)], masks)
    for layer, masks in case.get("zeroed_channels", {}).items():
        entries = context.layers[int(layer)]
        assert_same_bits([(keys == 0).all(0).nonzero()[:, 0] for keys in entries.keys.split(entries.lengths)], masks)


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_the_same(outcomes, name):
    case, (_, result) = CASES[name], outcomes[name]
    assert result["details"]["token_ids"] == case["token_ids"]
    assert result["answer"] == case["answer"]
    tolerance = 0.1 if case.get("near_tie") else 1e-3
    torch.testing.assert_close(result["details"]["logprobs"], case["logprobs"], atol=tolerance, rtol=0)
