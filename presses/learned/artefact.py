"""The file that `calibrate` writes, and the store where presses find it again."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from kvpress_like.kv.identity import UNKNOWN, ModelIdentity
from kvpress_like.support.files import replacing

FORMAT = "kvpress_like.calibration"
VERSION = 2  # it has the fuller identity of the model


@dataclass(frozen=True, eq=False)
class Artefact:
    """What a press has learned about a model. Tables have a row for each of the model's layers, pressed or not."""

    tensors: Mapping[str, Tensor]
    settings: Mapping[str, Any] = field(default_factory=dict)

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """The tensor of this name, which must have this shape; None allows any size."""
        if name not in self.tensors:
            raise ValueError(f"it has no tensor {name!r}")
        tensor = self.tensors[name]
        if tensor.dim() != len(shape) or any(n not in (None, m) for n, m in zip(shape, tensor.shape, strict=True)):
            needed = ", ".join("any" if n is None else str(n) for n in shape)
            raise ValueError(f"its {name} has shape {tuple(tensor.shape)}, and the model needs ({needed})")
        if not tensor.isfinite().all():
            raise ValueError(f"its {name} holds values that are not finite")
        return tensor


@dataclass(frozen=True)
class Header:
    """What a calibration file says about itself."""

    kind: str
    model: ModelIdentity
    settings: Mapping[str, Any]


def write(path: Path, artefact: Artefact, kind: str, model: ModelIdentity) -> None:
    header = json.dumps({"kind": kind, **model.as_json(), "settings": artefact.settings})
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in artefact.tensors.items()}
    with replacing(path) as partial:
        partial.write_bytes(save(tensors, {"format": FORMAT, "version": str(VERSION), "calibration": header}))


def read_header(path: Path) -> Header | None:
    """None if this is not a calibration file."""
    if not path.is_file():
        return None
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError:
        return None
    if metadata.get("format") != FORMAT:
        return None
    if (version := metadata.get("version")) not in ("1", "2"):
        raise ValueError(f"{path} has format version {version}, and this release reads up to {VERSION}: upgrade it")
    try:
        header = json.loads(metadata["calibration"])
        return Header(header["kind"], ModelIdentity.from_json(header), header["settings"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: its header cannot be read") from error


def file_name(kind: str) -> str:
    return f"{kind}.safetensors"


def short_name(model_id: str) -> str:
    """The last part of a Hub id or of a folder's path."""
    return Path(model_id).name


def store() -> Path:
    return Path(constants.HF_ASSETS_CACHE).expanduser() / "kvpress_like"


def folder_for(model: ModelIdentity) -> Path:
    """Where the store keeps a model's files. The name is for people: `find` goes by what the files say."""
    digest = hashlib.sha256(json.dumps([model.settings, model.weights], sort_keys=True).encode()).hexdigest()
    digest = digest if model.weights and UNKNOWN not in model.weights else model.sampled_digest
    name = re.sub(r"[^\w.-]", "_", short_name(model.name))[:80].lstrip(".")
    return store() / f"{name}-{digest[:8]}"


def stored(kind: str) -> list[Path]:
    """The store's files of this kind, for any model, newest first."""
    return sorted(store().glob(f"*/{file_name(kind)}"), key=lambda path: -path.stat().st_mtime_ns)


def find(kind: str, model: ModelIdentity) -> Path | None:
    """The newest file that was made for this model, under whatever name."""
    for path in stored(kind):
        if path.parent == folder_for(model):
            return path  # if it is damaged, loading it says so
        try:
            header = read_header(path)
        except ValueError:
            continue
        if header is None or header.model.difference(model):
            continue
        # Format 1 cannot compare quantised and offloaded weights, so there the name has to agree too.
        if header.model.comparable(model) or short_name(header.model.name) == short_name(model.name):
            return path
    return None
