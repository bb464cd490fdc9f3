"""Tiny random artefacts in the published formats, so that no test asks a real host for one."""

import json
import sys
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from kvpress_like.presses.learned.base import Learned, shape_of
from kvpress_like.presses.registry import make_press

from ..tiny import tiny_model

SINK, RECENT = 4, 12  # DuoAttention's, small enough for tests/tiny.py's text
N_RESTORE, RANK = 3, 2


def artefact_options(name, folder, model=None):
    """The `make_press` options that point a registry name at an artefact in `folder`; {} if it needs none."""
    press = next(learned_in(make_press(name)), None)
    return {} if press is None else {"path": str(write_artefact(press.kind, folder, model))}


def learned_in(press):
    if isinstance(press, Learned):
        yield press
    for inner in press.inner_presses() if press else ():
        yield from learned_in(inner)


def write_artefact(kind, folder, model=None):
    """The file or folder to give as `path`. The model is `tiny_model()` by default."""
    folder = Path(folder) / kind
    folder.mkdir(parents=True, exist_ok=True)
    generator = torch.Generator().manual_seed(0)
    model = model or tiny_model()
    writer = next(writer for prefix, writer in WRITERS.items() if kind.startswith(prefix))
    return writer(folder, model, shape_of(model), lambda *size: torch.randn(size, generator=generator)) or folder


def _qfilter(folder, model, s, draw):
    save_file({"q_filters": draw(s.n_layers, s.n_heads, s.key_size)}, folder / "model.safetensors")


def _statistics(folder, model, s, draw):
    sizes = s.n_layers, s.n_heads * s.group, s.key_size
    root = draw(*sizes, s.key_size) / s.key_size**0.5
    save_file({"query_mean": draw(*sizes), "query_cov": root @ root.mT}, folder / "model.safetensors")


def _kvzap(folder, model, s, draw, maps):
    tensors = {}
    for layer in range(s.n_layers):
        for name, (rows, columns) in maps.items():
            tensors[f"layers.{layer}.{name}weight"] = draw(rows, columns) / columns**0.5
            tensors[f"layers.{layer}.{name}bias"] = draw(rows) / 4 - 4 * (rows == s.n_heads)  # logs of small scores
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    width = maps["0."][0] if "0." in maps else None
    config = {"input_dim": s.hidden_size, "output_dim": s.n_heads, "n_modules": s.n_layers, "hidden_dim": width}
    (folder / "config.json").write_text(json.dumps({"model_type": "kvzap", **config}))


def _fastkvzip(folder, model, s, draw):
    def gate():
        return {
            "q_proj.weight": draw(s.n_heads * s.group * 16, s.hidden_size) / 8,
            "q_proj.bias": draw(s.n_heads * s.group * 16),
            "k_proj.weight": draw(s.n_heads * 16, s.hidden_size) / 8,
            "q_norm.weight": 1 + draw(16) / 4,
            "k_norm.weight": 1 + draw(16) / 4,
            "k_base": draw(s.n_heads, 1, 16, 16),
            "b": draw(s.n_heads, 1, s.group) / 4,
        }

    path = folder / f"q{s.group}_dim16_sink16.pt"
    torch.save({"module": [gate() for _ in range(s.n_layers)], "loss": [np.ones(3), np.float32(0.5)]}, path)
    return path


def _duo_attention(folder, model, s, draw):
    (folder / "config.json").write_text(json.dumps({"sink_size": SINK, "recent_size": RECENT}))
    np.savetxt(folder / "full_attention_heads.tsv", draw(s.n_layers, s.n_heads).sigmoid().numpy(), delimiter="\t")


def _lukv(folder, model, s, draw):
    ratios = torch.arange(1, 100).view(-1, 1, 1) / 100
    lean = torch.zeros(s.n_layers, s.n_heads)
    tilt = draw(len(s.pressed), s.n_heads).tanh()
    lean[list(s.pressed)] = (tilt - tilt.mean()) / 2  # so that the mean is the overall ratio
    np.save(folder / "curves.npy", (ratios + lean * ratios * (1 - ratios)).double().numpy())
    return folder / "curves.npy"


def _restorekv(folder, model, s, draw):
    names = ["q_proj", "k_proj", "v_proj", "down_proj"]
    tensors = {}
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in names:
            tensors[f"base_model.model.{name}.lora_A.weight"] = draw(RANK, module.in_features) / 8
            tensors[f"base_model.model.{name}.lora_B.weight"] = draw(module.out_features, RANK) / 4
    save_file(tensors, folder / "adapter_model.safetensors")
    save_file({"restore_embeddings": draw(N_RESTORE, s.hidden_size) / 6}, folder / "restore_embeddings.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 3, "target_modules": names}
    (folder / "adapter_config.json").write_text(json.dumps(config))


WRITERS = {
    "qfilter": _qfilter,
    "expected_attention_stats": _statistics,
    "kvzap_linear": lambda folder, model, s, draw: _kvzap(folder, model, s, draw, {"": (s.n_heads, s.hidden_size)}),
    "kvzap_mlp": lambda folder, model, s, draw: _kvzap(
        folder, model, s, draw, {"0.": (24, s.hidden_size), "2.": (s.n_heads, 24)}
    ),
    "fastkvzip": _fastkvzip,
    "duo_attention": _duo_attention,
    "lukv": _lukv,
    "restorekv": _restorekv,
}


@pytest.fixture(autouse=True)
def network(monkeypatch, tmp_path):
    """An empty store, and a Hub and a web that have only the local files which a test puts in `files`."""
    world = SimpleNamespace(files={}, asked=[])

    def find(address):
        world.asked.append(address)
        if address not in world.files:
            raise ConnectionError(address)
        return Path(world.files[address])

    def get(url, **options):
        return SimpleNamespace(content=find(url).read_bytes(), raise_for_status=lambda: None)

    monkeypatch.setattr("kvpress_like.presses.learned.base._artefacts", OrderedDict())
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, name: find(f"{repository}/{name}"))
    monkeypatch.setattr(huggingface_hub, "get_session", lambda: SimpleNamespace(get=get))
    monkeypatch.setitem(sys.modules, "datasets", None)
    return world


def plain_run(model, ids):
    """For each layer, from Transformers' own forward: x [N, D], q̃ [H·G, N, d], k [H, N, d] and v [H, N, d]."""
    seen = []
    hooks = [
        layer.self_attn.q_proj.register_forward_hook(lambda _, x, q: seen.append((x[0][0], q[0])))
        for layer in model.model.layers
    ]
    with torch.no_grad():
        cache = model(torch.tensor([ids])).past_key_values
    for hook in hooks:
        hook.remove()
    return [
        SimpleNamespace(x=x, q=q.unflatten(1, (-1, 16)).transpose(0, 1), k=held.keys[0], v=held.values[0])
        for (x, q), held in zip(seen, cache.layers, strict=True)
    ]


def rotated(model, states, positions):
    """RoPE by the model's own tables, on states [..., T, d]."""
    cos, sin = (one[0] for one in model.model.rotary_emb(states, torch.as_tensor(positions)[None]))
    return states * cos + torch.cat([-states[..., 8:], states[..., :8]], -1) * sin
