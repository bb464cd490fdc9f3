"""The digest by which stores tell presses apart."""

import numpy as np
import torch

import kvpress_like as kv
from kvpress_like.presses.identity import press_identity
from kvpress_like.presses.registry import PRESSES, make_press

from ..tiny import TEXT
from .artefacts import artefact_options

OWN = """
import kvpress_like as kv
SCALE = {scale}
def weigh(keys): return SCALE * keys.{reduce}(-1)
class Own(kv.ScorerPress):
    def __init__(self, power=1):
        super().__init__(0.5)
        self.exponent = power
        self.calls = 0
    def score_layer(self, layer):
        self.calls += 1
        self.latest = weigh(layer.keys) ** self.exponent
        return self.latest
"""


def own(scale=1, reduce="sum", **arguments):
    exec(OWN.format(scale=scale, reduce=reduce), names := {"__name__": "notebook"})
    return names["Own"](**arguments)


def test_classes_arguments_inner_presses_and_versions_differ(monkeypatch):
    presses = [None, kv.SnapKVPress(0.5), kv.SnapKVPress(0.6), kv.SnapKVPress(0.5, window_size=8), kv.KnormPress(0.5)]
    presses += [kv.AdaKVPress(press) for press in presses[1:]]
    found = [press_identity(press) for press in presses]
    assert len(set(found)) == len(presses)
    assert press_identity(kv.SnapKVPress(np.float64(0.5))) == found[1]
    assert press_identity(kv.KnormPress(0)) == press_identity(kv.KnormPress(0.0))
    monkeypatch.setattr(kv.KnormPress, "method_version", 7)
    assert press_identity(presses[-1]) != found[-1]


def test_a_run_changes_no_identity(pipe, tmp_path):
    names = [name for name in PRESSES if any(word in name for word in ("duo", "lukv", "stats", "dms", "kvzap"))]
    presses = [make_press(name, **artefact_options(name, tmp_path / name)) for name in names if "fly" not in name]
    for press in [*presses, kv.ComposedPress([kv.KnormPress(0.2), kv.SnapKVPress(0.2)]), own()]:
        before = press_identity(press)
        pipe.compress(TEXT, press)
        assert press_identity(press) == before, press


def test_a_users_press_counts_by_its_code_and_attributes():
    assert press_identity(own()) == press_identity(own())
    assert len({press_identity(press) for press in (own(), own(scale=2), own(reduce="mean"), own(power=2))}) == 4


def test_an_artefact_counts_by_its_contents(tmp_path):
    first, second = (make_press("qfilter", **artefact_options("qfilter", tmp_path / name)) for name in "ab")
    assert press_identity(first) == press_identity(second)
    [file] = (tmp_path / "b").rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    found = {press_identity(first), press_identity(second)}
    for value in (0.0, 1.0):
        first.q_filters = torch.full((3, 2, 16), value)
        found.add(press_identity(first))
    assert len(found) == 4
