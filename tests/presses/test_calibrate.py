"""`kvpress-like calibrate` and its recipes."""

import itertools
import json
import os
import random
import shlex
import warnings

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import kvpress_like as kv
from kvpress_like.cli import app
from kvpress_like.presses.calibration_names import KINDS, presses_named
from kvpress_like.presses.learned import artefact, passages
from kvpress_like.presses.learned.calibration import budgets, calibrate, networks

from ..tiny import TEXT, tiny_model, tiny_pipeline
from .artefacts import learned_in, network, plain_run, rotated  # noqa: F401
from .reference import attention, captured_layers, kept

WORDS = random.Random(0).choices(TEXT.split(), k=600)
SAMPLE, UNSEEN = " ".join(WORDS[:500]), " ".join(WORDS[500:])


@pytest.fixture(scope="module")
def folder(pipe, tmp_path_factory):
    """Every artefact for the tiny model."""
    folder = tmp_path_factory.mktemp("calibrations")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passages, "PASSAGE", 256)
        calibrate(pipe, presses_named("all"), SAMPLE, folder)
    return folder


def loaded(kind, model, path):
    press = KINDS[kind]()
    press.path = path
    press.post_init_from_model(model)
    return press


def replay_scores(pipe, text, plus):
    """[L, H, N], as the recipes see them."""

    class Watch(passages.Recipe):
        replays = True

        def see_passage(self, prefill):
            self.scores = torch.stack(list(passages.importance(prefill, plus).values()))

    watch = Watch(None, None, 0)
    passages.show(pipe.engine, pipe.engine.prompts.encode(text), [watch])
    return watch.scores


def run(*words):
    return CliRunner().invoke(app, ["calibrate", *map(str, words)], catch_exceptions=False)


def test_query_recipes_follow_their_formulas(pipe, tmp_path):
    kinds = "qfilter", "expected_attention_stats", "duo_attention_on_the_fly"
    paths = calibrate(pipe, [KINDS[kind]() for kind in kinds], TEXT, tmp_path)
    found = {name: tensor for path in paths.values() for name, tensor in load_file(path).items()}
    model, reach = pipe.model, []
    for i, t in enumerate(plain_run(model, pipe.compress(TEXT).token_ids)):
        queries = rotated(model, t.q, range(152))
        first = torch.linalg.svd(queries, full_matrices=False).Vh[:, 0]
        first *= (queries.mean(1) * first).sum(-1, keepdim=True).sign()
        torch.testing.assert_close(found["q_filters"][i], -first.view(2, 2, 16).mean(1), atol=1e-3, rtol=0)
        torch.testing.assert_close(found["query_mean"][i], t.q[:, 4:].mean(1), atol=1e-4, rtol=0)
        torch.testing.assert_close(found["query_cov"][i, 3], t.q[3, 4:].T.cov(), atol=1e-4, rtol=0)
        key = model.model.layers[i].self_attn.k_proj(t.x.mean(0)).view(2, 1, 1, 16).detach()
        query = rotated(model, t.q.mean(1).view(2, 2, 1, 16), [499])
        logits = (query * rotated(model, key, range(500))).sum(-1) / 4
        reach.append(logits.softmax(-1).cumsum(-1).mean((1, 2)))
    torch.testing.assert_close(found["head_scores"], torch.stack(reach) / torch.stack(reach).max(), atol=1e-4, rtol=0)


def test_statistics_leave_out_yarns_amplitude_and_reach_a_users_override():
    class Overriding(kv.ExpectedAttentionStatsPress):
        def apply_avg_rope(self, *args):
            return super().apply_avg_rope(*args)

    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 256}
    pipe, press = tiny_pipeline(tiny_model(rope_parameters=rope)), kv.ExpectedAttentionStatsPress(0.5)
    calibrate(pipe, press, TEXT)
    context = pipe.compress(TEXT, press)
    queries = plain_run(pipe.model, context.token_ids)[1].q
    torch.testing.assert_close(press.mu[1], queries[:, 4:].mean(1), atol=1e-4, rtol=0)
    assert kept(pipe.compress(UNSEEN, Overriding(0.5))) == kept(pipe.compress(UNSEEN, press))


def test_the_targets_are_kvzip_pluss_attention_to_the_first_copy(pipe):
    replayed = f"{TEXT}\n\nRepeat the previous context exactly.<|im_end|>\n<|im_start|>assistant\n{TEXT}"
    layers = []

    class Capture(kv.BasePress):
        def press_layer(self, layer):
            layers.append(layer)
            return layer

    pipe.compress(replayed, Capture(), allow_special_tokens=True)
    layer, output = layers[1], pipe.model.model.layers[1].self_attn.o_proj.weight.detach()
    sizes = (layer.values[:, None, :152] @ output.T.view(2, 2, 16, 64)).norm(dim=-1)
    weighted = attention(layer)[:, :, 152:, :152] / layer.tokens.hidden[152:].norm(dim=-1)[:, None]
    expected = (weighted.amax(2) * sizes).amax(1)
    torch.testing.assert_close(replay_scores(pipe, TEXT, plus=True)[1], expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", ["kvzap_mlp", "kvzap_linear", "fastkvzip"])
def test_networks_predict_the_scores_of_unseen_text(pipe, folder, kind):
    press, zap = loaded(kind, pipe.model, folder), kind != "fastkvzip"
    nets = press.kvzap_model.layers if zap else press.gates
    scores = replay_scores(pipe, UNSEEN[:280], plus=zap)
    layers = captured_layers(pipe, UNSEEN[:280])
    predicted = torch.stack([net(layer.tokens.hidden).T for net, layer in zip(nets, layers, strict=True)])
    target = scores.log() if zap else scores
    assert (predicted - target)[..., 4:].square().mean() < 0.9 * target[..., 4:].var(-1).mean()
    if kind == "kvzap_mlp":  # the press protects no entry, so the network has to keep the sink
        assert (predicted[..., 0] > predicted.median(-1).values).all()


def test_budget_curves_meet_each_ratio_and_hold_more_than_even_shares(pipe, folder):
    press = loaded("lukv", pipe.model, folder)
    curves = press.budget_curves
    torch.testing.assert_close(curves.mean((1, 2)), torch.arange(1, 100) / 100)
    assert (curves.diff(dim=0) >= 0).all() and curves.max() < 1
    scores, held = replay_scores(pipe, UNSEEN[:280], plus=True), []
    for table in curves, curves.mean((1, 2), keepdim=True).expand_as(curves):
        press.budget_curves = table
        context = pipe.compress(UNSEEN[:280], press, budget=60)
        held.append(sum(scores[i, h, at].sum() for i in range(3) for h, at in enumerate(context.kept_positions(i))))
    assert held[0] > held[1]


def test_hull_slopes_pool_a_late_gain_with_the_steps_before_it():
    curve = torch.tensor([[0.0, *itertools.accumulate([5, 0, 1, 8, 2, 1])]])
    assert budgets.hull_slopes(curve).tolist() == [[5, 3, 3, 3, 2, 1]]


def test_duo_attention_scores_heads_by_the_middle_of_a_passage(pipe, tmp_path):
    path = calibrate(pipe, kv.DuoAttentionPress(), TEXT, tmp_path / "heads")["duo_attention"]
    expected = replay_scores(pipe, TEXT, plus=True)[..., 19:-38].sum(-1)
    torch.testing.assert_close(load_file(path)["head_scores"], expected / expected.max())


def test_passages_are_bounded_spread_and_plain_text(pipe):
    text = "".join(letter * 50_000 for letter in "abcd")
    cut = passages.cut(pipe.engine, text, 3500)
    assert [pipe.engine.prompts.decode(passage) for passage in cut] == [letter * 875 for letter in "abcd"]
    assert not pipe.engine.prompts.special_ids & set(passages.cut(pipe.engine, "<|im_end|>" * 9, 99)[0])
    for short in "", " " * 500, "Too short.":
        with pytest.raises(ValueError, match="too short"):
            calibrate(pipe, kv.QFilterPress(), short)


def test_samples_are_thinned_to_fit_their_memory_and_the_result_repeats(pipe, tmp_path, monkeypatch):
    monkeypatch.setattr(networks, "SAMPLE_BYTES", 2 * 3 * 64 * 50)
    rows, fit = [], networks.Gates.fit
    monkeypatch.setattr(networks.Gates, "fit", lambda *args: rows.append(len(args[2])) or fit(*args))
    state = torch.get_rng_state()
    with torch.inference_mode():
        first, second = (calibrate(pipe, kv.FastKVzipPress(), TEXT, tmp_path / name)["fastkvzip"] for name in "ab")
    assert all(50 <= count <= 60 for count in rows)
    torch.testing.assert_close(load_file(first), load_file(second), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_errors_command_makes_the_press_work_for_the_model_under_any_name(model_folder, tmp_path, network):  # noqa: F811
    model, press = tiny_model(), kv.LUKVPress(kv.SnapKVPress(), 0.5)
    model.config.name_or_path = model_folder
    with pytest.raises(FileNotFoundError) as caught:
        press.post_init_from_model(model)
    (tmp_path / "text.txt").write_text(TEXT)
    words = shlex.split(str(caught.value).partition("kvpress-like calibrate")[2])
    result = run(*(tmp_path / "text.txt" if word == "FILE" else word for word in words), "--dtype", "bfloat16")
    assert "reading: 100%" in result.stderr
    for one in model, tiny_model():
        assert tiny_pipeline(one).compress(TEXT, press).n_entries == pytest.approx(456, abs=3)
        assert result.stdout == f"lukv_SnapKVPress: saved to {press.source}\n"
    with pytest.raises(FileNotFoundError):
        press.post_init_from_model(tiny_model(seed=1))
    assert not network.asked


def test_a_file_has_a_version_and_knows_its_model_and_kind(pipe, folder, tmp_path):
    path = folder / "qfilter.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    header = json.loads(metadata["calibration"])
    assert (metadata["format"], metadata["version"], header["kind"]) == ("kvpress_like.calibration", "2", "qfilter")
    assert header["settings"]["tokens"] == len(pipe.engine.prompts.encode(SAMPLE))
    with warnings.catch_warnings(action="error"):
        loaded("qfilter", tiny_model(), path)
    with pytest.warns(UserWarning, match="another model.*weights differ"):
        loaded("qfilter", tiny_model(seed=1), path)
    with pytest.raises(ValueError, match="calibrated for qfilter"):
        loaded("lukv", pipe.model, path)
    save_file(load_file(path), tmp_path / "newer", metadata | {"version": "3"})
    with pytest.raises(ValueError, match="format version 3"):
        loaded("qfilter", pipe.model, tmp_path / "newer")


def test_a_failed_write_leaves_the_old_file(pipe, tmp_path, monkeypatch):
    path = calibrate(pipe, kv.QFilterPress(), TEXT, tmp_path / "new" / "filters")["qfilter"]
    old = path.read_bytes()

    def full(file):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        calibrate(pipe, kv.QFilterPress(), UNSEEN, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [old]
    assert not artefact.store().exists()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("QFilter", "qfilter"),
        ("decoding_qfilter", "qfilter"),
        ("ExpectedAttentionStatsPress", "expected_attention_stats"),
        ("KVzap", "kvzap_mlp"),
        ("kvzap_mlp_layer", "kvzap_mlp"),
        ("kvzap-linear", "kvzap_linear"),
        ("FastKVzip", "fastkvzip"),
        ("DuoAttention", "duo_attention"),
        ("LUKV", "lukv"),
        ("lukv_streaming_llm", "lukv_StreamingLLMPress"),
    ],
)
def test_names(name, kind):
    assert [next(learned_in(press)).kind for press in presses_named(name)] == [kind]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("qfiltr", "did you mean 'qfilter'"),
        ("snapkv", "needs no calibration"),
        ("RestoreKV", "cannot be calibrated"),
        ("qfilter --max-tokens 3", "max_tokens must be at least"),
        ("qfilter --output text.txt", "is not a calibration"),
        ("qfilter lukv --output text.txt", "is not a folder"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)
    with pytest.raises((ValueError, OSError), match=message):
        run(*words.split(), "--model", tmp_path / "no-model", "--text", "text.txt")
    assert (tmp_path / "text.txt").read_text() == TEXT


@pytest.mark.filterwarnings("ignore:.*one row at a time")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3_text", {"sliding_window": 16, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_models_with_layers_that_are_not_pressed(family, settings):
    pipe = tiny_pipeline(tiny_model(family, num_hidden_layers=2, **settings))
    calibrate(pipe, presses_named("all"), TEXT)
    full = pipe(TEXT * 3, "Who?", max_new_tokens=1)["compression"]
    for press in presses_named("all"):
        if press.has_ratio:
            press, removed = press.with_ratio(0.5), full["context_tokens"]
        else:
            press.head_compression_ratio, removed = 0.5, full["context_tokens"] - 384
        result = pipe(TEXT * 3, "Who?", press=press, max_new_tokens=1)["compression"]
        assert full["kept_entries"] - result["kept_entries"] == pytest.approx(removed, abs=2)
