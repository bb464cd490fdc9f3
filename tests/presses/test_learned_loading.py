"""Where the learned presses find their artefacts, and what they say when they cannot."""

import fractions
import json
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import kvpress_like as kv
from kvpress_like.presses.calibration_names import KINDS
from kvpress_like.presses.learned.base import shape_of
from kvpress_like.presses.learned.lukv import BUDGET_CURVE_URLS

from ..tiny import TEXT, tiny_model
from .artefacts import RECENT, SINK, network, write_artefact  # noqa: F401

LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
GITHUB = "https://raw.githubusercontent.com"
MAKERS = {
    **KINDS,
    "restorekv": kv.RestoreKVPress,
    "restorekv_plus": lambda: kv.RestoreKVPress(kvzip_plus_normalization=True),
}
PUBLISHED = {
    "qfilter": "nthngdy/Llama-3.1-8B-Instruct_qfilt",
    "expected_attention_stats": "alessiodevoto/exp_att_stats_meta-llama_Llama-3.1-8B-Instruct_"
    "kmfoda_booksum_100_1000_4",
    "kvzap_mlp": "nvidia/KVzap-mlp-Llama-3.1-8B-Instruct",
    "kvzap_linear": "nvidia/KVzap-linear-Llama-3.1-8B-Instruct",
    "fastkvzip": "Jang-Hyun/Fast-KVzip/llama-3.1-8b-instruct",
    "duo_attention": f"{GITHUB}/mit-han-lab/duo-attention/refs/heads/main/attn_patterns/Meta-Llama-3.1-8B-Instruct/"
    "lr=0.02-reg=0.05-ctx=1000_128000-multi_passkey10",
    "lukv": f"{GITHUB}/baidu-baige/LU-KV/main/evaluation/curve_data/llama-3.1-8b",
    "restorekv": "higokri/RestoreKV-Llama-3.1-8B-Instruct",
    "restorekv_plus": "higokri/RestoreKV-Llama-3.1-8B-Instruct_plus",
}


def named(name, **settings):
    model = tiny_model(**settings)
    model.config.name_or_path = name
    return model


def load(kind, model, path=None):
    press = MAKERS[kind]()
    press.path = path
    press.post_init_from_model(model)
    return press


def publish(network, kind, folder, model, address=None):  # noqa: F811
    write_artefact(kind, folder, model)
    for file in (folder / kind).iterdir():
        name = file.name.replace("curves", "ea_0.02_sink4_win1_llama_avg_ratio")
        network.files[f"{address or PUBLISHED[kind]}/{name}"] = file


@pytest.mark.parametrize("kind", PUBLISHED)
def test_published_artefacts_are_fetched_once(network, tmp_path, kind):  # noqa: F811
    model = named(LLAMA)
    publish(network, kind, tmp_path, model)
    first, asked = load(kind, model), list(network.asked)
    second = load(kind, model)
    assert getattr(first, first.holder) is getattr(second, first.holder) is not None
    assert network.asked == asked
    if PUBLISHED[kind].startswith(GITHUB):  # the Hub's client has a cache of its own
        load(kind, named("/models/Llama-3.1-8B-Instruct"))
        assert network.asked == asked


def test_published_names_follow_the_model(network, tmp_path, monkeypatch):  # noqa: F811
    for name, repository in ("Meta-Llama-3-8B", "Llama-3-8B"), ("Meta-Llama-3.1-405B", "Meta-Llama-3.1-405B"):
        with pytest.raises(FileNotFoundError, match=f"nthngdy/{repository}_qfilt"):
            load("qfilter", named(f"meta-llama/{name}"))
    model = named("me/mine")
    monkeypatch.setitem(BUDGET_CURVE_URLS, ("me/mine", "KnormPress"), "https://curves.invalid/a.npy")
    network.files["https://curves.invalid/a.npy"] = write_artefact("lukv", tmp_path, model)
    press = kv.LUKVPress(kv.KnormPress())
    press.post_init_from_model(model)
    assert press.budget_curves.shape == (99, 3, 2)
    model = named(LLAMA)
    publish(network, "duo_attention", tmp_path, model)
    sink, recent, table = kv.DuoAttentionPress.load_attention_pattern(model)
    assert (sink, recent, table.shape) == (SINK, RECENT, (3, 2))


@pytest.mark.parametrize("kind", KINDS)
def test_with_no_artefact_the_error_gives_the_command(kind, tmp_path):
    model, command = named("/my models/tiny"), f"kvpress-like calibrate {kind} --model '/my models/tiny' --text FILE"
    with pytest.raises(FileNotFoundError) as caught:
        load(kind, model)
    assert str(caught.value).endswith(command)
    with pytest.raises(FileNotFoundError) as caught:
        load(kind, model, tmp_path / "absent")
    assert str(caught.value).endswith(f"{command} --output {tmp_path / 'absent'}")


def test_restorekv_says_that_it_cannot_be_calibrated_and_a_nameless_model_asks_no_host(pipe, network):  # noqa: F811
    with pytest.raises(FileNotFoundError, match="cannot be calibrated"):
        pipe.compress(TEXT, kv.RestoreKVPress(0.5))
    assert not network.asked


@pytest.mark.parametrize("kind", PUBLISHED)
def test_an_artefact_of_another_size_is_refused(pipe, tmp_path, kind):
    for settings in {"num_hidden_layers": 4}, {"num_key_value_heads": 1, "num_attention_heads": 2, "hidden_size": 32}:
        path = write_artefact(kind, tmp_path, tiny_model(**settings))
        with pytest.raises(ValueError, match=r"cannot use .*(has shape|for 4 layers|does not have|sizes)"):
            load(kind, pipe.model, path)


@pytest.mark.parametrize("kind", PUBLISHED)
def test_damaged_files_are_named(pipe, tmp_path, kind):
    path = write_artefact(kind, tmp_path, pipe.model)
    for file in (tmp_path / kind).iterdir():
        file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(ValueError, match=f"cannot use {path}.*not a calibration file"):
        load(kind, pipe.model, path)


def test_only_tensors_and_float_arrays_are_unpickled(pipe, tmp_path):
    allowed = set(torch.serialization.get_safe_globals())
    torch.save({"module": [], "other": fractions.Fraction(1, 3)}, tmp_path / "gates.pt")
    with pytest.raises(ValueError, match="more than tensors and float arrays"):
        load("fastkvzip", pipe.model, tmp_path / "gates.pt")
    np.save(tmp_path / "curves.npy", np.array([fractions.Fraction(1, 3)]))
    with pytest.raises(ValueError, match="Object arrays"):
        load("lukv", pipe.model, tmp_path / "curves.npy")
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_gates_saved_under_numpy_1_load(pipe, tmp_path):
    path = write_artefact("fastkvzip", tmp_path, pipe.model)
    states = [gate.state_dict() for gate in load("fastkvzip", pipe.model, path).gates]
    torch.save({"module": states, "loss": np.ones(2)}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    assert torch.equal(load("fastkvzip", pipe.model, path).gates[2].b, states[2]["b"])


def test_a_head_table_as_windows_saves_it(pipe, tmp_path):
    table = write_artefact("duo_attention", tmp_path, pipe.model) / "full_attention_heads.tsv"
    table.write_bytes("\ufeff0.5\t1.5\r\n\r\n-1\t0.25\r\n1e-1\t0\r\n".encode())
    assert load("duo_attention", pipe.model, table).head_scores.tolist() == [[0.5, 1], [0, 0.25], [0.1, 0]]


def test_a_changed_file_is_read_again_and_an_assigned_value_is_kept(pipe, tmp_path):
    file = write_artefact("qfilter", tmp_path, pipe.model) / "model.safetensors"
    press = load("qfilter", pipe.model, file)
    for value in 1.0, float("nan"):
        save_file({"q_filters": torch.full((3, 2, 16), value)}, file)
        os.utime(file, (value == 1, value == 1))
        if value == 1:
            press.post_init_from_model(pipe.model)
            assert press.q_filters.eq(1).all()
    with pytest.raises(ValueError, match="not finite"):
        press.post_init_from_model(pipe.model)
    press = kv.QFilterPress(0.5)
    press.q_filters = torch.ones(3, 2, 16)
    assert pipe.compress(TEXT, press).n_entries == 456


def test_loading_leaves_the_random_state_and_follows_the_dtype(tmp_path):
    model = tiny_model()
    paths = {kind: write_artefact(kind, tmp_path, model) for kind in ("kvzap_mlp", "fastkvzip", "qfilter")}
    state = torch.get_rng_state()
    presses = [load(kind, model, path) for kind, path in paths.items()]
    assert torch.equal(torch.get_rng_state(), state)
    presses[2].post_init_from_model(model.bfloat16())
    assert presses[2].q_filters.dtype == shape_of(model).dtype == torch.bfloat16


def test_kvzaps_two_kinds_are_told_apart(pipe, tmp_path):
    with pytest.raises(ValueError, match="model_type='linear'"):
        load("kvzap_mlp", pipe.model, write_artefact("kvzap_linear", tmp_path, pipe.model))
    config = kv.KVzapConfig(input_dim=64, output_dim=2, n_modules=3, hidden_dim=8)
    kv.KVzapModel(config).save_pretrained(tmp_path / "mine")
    assert load("kvzap_mlp", pipe.model, tmp_path / "mine").kvzap_model.config.hidden_dim == 8


def test_lora_scales_follow_the_config_and_other_adapters_are_refused(pipe, tmp_path):
    folder = write_artefact("restorekv", tmp_path, pipe.model)
    config = {"lora_alpha": 4, "use_rslora": True, "alpha_pattern": {"k_proj": 8}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    adapter = load("restorekv", pipe.model, folder).adapter
    scales = [adapter[f"model.layers.1.self_attn.{name}"].scale for name in ("q_proj", "k_proj")]
    assert scales == pytest.approx([4 / 2**0.5, 8 / 2**0.5])
    weights = folder / "adapter_model.safetensors"
    save_file({**load_file(weights), "base_model.model.lm_head.weight": torch.ones(1)}, folder / "more")
    (folder / "more").replace(weights)
    with pytest.raises(ValueError, match="not a plain LoRA"):
        load("restorekv", pipe.model, folder)


def test_scoring_on_the_fly_reads_booksum_once(model_folder, monkeypatch):
    samples = []
    chapters = SimpleNamespace(sample=lambda *n, **how: samples.append((n, how)) or np.array([TEXT, TEXT[::-1]]))
    dataset = SimpleNamespace(to_pandas=lambda: {"chapter": chapters})
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=lambda *name, **split: dataset))
    model = named(model_folder)
    press, _ = (load("duo_attention_on_the_fly", model) for _ in range(2))
    assert samples == [((50,), {"random_state": 42})]
    assert (press.sink_size, press.recent_size, len(press.head_scores.unique())) == (128, 256, 6)
