"""The file format of a saved context, described in docs/contexts.md."""

import json
import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..support.files import replacing
from .codec import Codec
from .codes import Codes
from .config import CompressionConfig
from .encoded import EncodedEntries
from .entries import Absent, Entries
from .identity import ModelIdentity
from .quantized import QuantizedEntries, StoredEntries
from .stored import describe
from .texts import Text

FORMAT = "kvpress_like.context"
VERSION = 4
WITHOUT_CODEC = 3  # the version of a file that needs nothing newer, so that earlier releases read it
PLAIN_FIELDS = (
    "full_lengths",
    "next_position",
    "closing",
    "enable_thinking",
    "report",
    "template",
    "shared_layers",
    "latent_size",
    "peaks",
)
COUNTS = ("n_pressed", "n_pinned")
PARTS = ("keys", "values", "positions", "bias")
CODE_PARTS = ("data", "scales", "anchors")


def write(path: str | os.PathLike[str], context: Mapping[str, Any]) -> None:
    """From the fields of a `CompressedContext`."""
    tensors = {"token_ids": torch.tensor(context["token_ids"], dtype=torch.int32, device="cpu")}
    codec = _codec(context["layers"].first, tensors)
    for index, entries in context["layers"].items():
        parts = {name: getattr(entries, name) for name in PARTS} | {f"mark.{n}": m for n, m in entries.marks.items()}
        for side in PARTS[:2] if entries.bits else ():
            codes = parts.pop(side)
            parts |= {f"{side}.{name}": getattr(codes, name) for name in CODE_PARTS}
        # safetensors refuses tensors that share memory.
        tensors |= {
            f"{index}.{name}": part.to("cpu", copy=_seen(part, tensors))
            for name, part in parts.items()
            if isinstance(part, Tensor)
        }
    for index, parts in context["state"].items():
        tensors |= {f"{index}.state.{name}": part.cpu() for name, part in parts.items()}
    try:
        decode_press = describe(context["decode_press"])
    except ValueError as error:
        raise ValueError(f"cannot save this context: its decode-time press {error}") from None
    header = {name: context[name] for name in PLAIN_FIELDS} | {
        "regime": context["rope_length"],
        **context["model"].as_json(),
        "layers": [[index, e.lengths, e.next_position, *(e.bits or ())] for index, e in context["layers"].items()],
        "state": [[index, list(parts)] for index, parts in context["state"].items()],
        "decode_press": decode_press,
        "texts": list(map(vars, context["texts"])),
        "recipe": context["config"] and context["config"].as_json() | {name: context[name] for name in COUNTS},
    }
    text, version = json.dumps(header | codec), VERSION if codec else WITHOUT_CODEC
    metadata = {"format": FORMAT, "version": str(version), "context": text, "crc32": _checksum(version, text, tensors)}
    try:
        with replacing(Path(path)) as partial:
            save_file(tensors, partial, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def _codec(layers: Mapping[int, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """The header's part on a codec, if there is one. It adds each tensor of the codes to `tensors`, once."""
    if not any(isinstance(entries, EncodedEntries) for entries in layers.values()):
        return {}
    parts = dict.fromkeys(part for entries in layers.values() for code in entries.codes for part in code.values())
    names = {part: f"code.{number}" for number, part in enumerate(parts)}
    tensors |= {name: part.cpu() for part, name in names.items()}
    try:
        codec = describe(next(iter(layers.values())).codec, exact=True)
    except ValueError as error:
        raise ValueError(
            f"cannot save this context: its codec {error}, and only plain dataclass fields are saved"
        ) from None
    encoded = [
        {
            "layer": index,
            "sizes": [side.shape[1] for side in entries.sides],
            "dtype": str(entries.keys.dtype),
            "codes": [{name: names[part] for name, part in code.items()} for code in entries.codes],
        }
        for index, entries in layers.items()
    ]
    return {"codec": codec, "encoded": encoded}


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a `CompressedContext`, with its decode-time press and its `codec` still as JSON."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"no saved context at {path}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is a safetensors file, but not a saved context")
            if metadata.get("version") not in ("1", "2", "3", "4"):
                found = metadata.get("version")
                raise ValueError(
                    f"{path} has format version {found}, and this release reads up to {VERSION}: upgrade it"
                )
            # Copies, so that the context does not depend on a mapping of the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a saved context ({error})") from error
    if metadata.get("crc32") != _checksum(int(metadata["version"]), metadata.get("context", ""), tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match")
    try:
        return _fields(json.loads(metadata["context"]), tensors)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its tensors do not match its header ({error})") from error


def _fields(header: Mapping[str, Any], unused: dict[str, Tensor]) -> dict[str, Any]:
    """A checksum is no proof, since anyone can write one. So everything is checked by what it must be."""
    ids, layers = unused.pop("token_ids"), {index: _entries(unused, index, *rest) for index, *rest in header["layers"]}
    if "codec" in header:
        codes = {name: unused.pop(name) for name in list(unused) if name.startswith("code.")}
        described = {one["layer"]: one for one in header["encoded"]}
        layers = {index: _encoded(entries, described[index], codes) for index, entries in layers.items()}
    state = {i: {name: unused.pop(f"{i}.state.{name}") for name in names} for i, names in header.get("state", ())}
    if unused:
        raise ValueError(f"it does not name {min(unused)}")
    if (ids.dtype, ids.dim()) != (torch.int32, 1) or (ids < 0).any():
        raise ValueError("token_ids must be a list of int32 ids")
    recipe = header.get("recipe") or {}
    counts = [header["next_position"], header.get("regime", 0), *header["full_lengths"]]
    counts += [recipe.get(name, 0) for name in COUNTS]
    if len(header["full_lengths"]) != len(layers) or not all(type(n) is int and 0 <= n < 2**31 for n in counts):
        raise ValueError("next_position and each layer's full length must be counts")
    for entries in layers.values():
        entries.check()
        allowed = ({torch.int16, torch.int32}, {torch.float16}) if entries.bits else ({torch.int32}, {torch.float32})
        for part, dtypes in zip((entries.positions, entries.bias), allowed, strict=True):
            if part is not None and part.dtype not in dtypes:
                raise ValueError(f"positions or a bias cannot be {part.dtype}")
    dtype = next((str(entries.keys.dtype).removeprefix("torch.") for entries in layers.values()), None)
    return {name: header[name] for name in PLAIN_FIELDS if name in header} | {
        "token_ids": tuple(ids.tolist()),
        "layers": layers,
        "rope_length": header["regime"],
        "state": state,
        "texts": [Text.from_json(one, len(ids)) for one in header.get("texts", ())],
        "model": ModelIdentity.from_json({**header, "model": {"dtype": dtype} | header["model"]}),
        "decode_press": header["decode_press"],
        "codec": header.get("codec"),
        "config": CompressionConfig.from_json(recipe) if recipe else None,
        **{name: recipe.get(name, 0) for name in COUNTS},
    }


def count_tokens(path: str | os.PathLike[str]) -> int:
    """From the header alone."""
    try:
        with safe_open(path, "pt") as file:
            if (file.metadata() or {}).get("format") == FORMAT:
                return math.prod(file.get_slice("token_ids").get_shape())
    except SafetensorError:
        pass
    raise ValueError(f"{path} is not a saved context")


def _entries(tensors: dict[str, Any], index: int, lengths: list[int], next_position: int, *bits: int) -> StoredEntries:
    """Takes its tensors out of `tensors`."""
    prefix = f"{index}.mark."
    marks = {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
    keys, values, positions, bias = (tensors.pop(f"{index}.{name}", None) for name in PARTS)
    if not bits:
        return Entries(keys, values, tuple(lengths), next_position, positions, bias, marks)
    keys, values = (
        Codes(width, *(tensors.pop(f"{index}.{side}.{name}", torch.empty(0)) for name in CODE_PARTS))
        for side, width in zip(PARTS[:2], bits, strict=True)
    )
    return QuantizedEntries(keys, values, tuple(lengths), next_position, positions, bias, marks)


def _encoded(entries: StoredEntries, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Any:
    """`entries` has all but the keys and values. The codec itself is still missing."""
    dtype = {str(one): one for one in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}[header["dtype"]]
    keys, values = (Absent((sum(entries.lengths), int(size)), dtype, torch.device("cpu")) for size in header["sizes"])
    codes = [{name: tensors[key] for name, key in code.items()} for code in header["codes"]]
    return EncodedEntries.like(entries, keys, values, codec=Codec(), codes=codes, layer=header["layer"])


def _seen(part: Tensor, tensors: Mapping[str, Tensor]) -> bool:
    return any(part.data_ptr() == other.data_ptr() for other in tensors.values())


def _checksum(version: int, header: str, tensors: Mapping[str, Tensor]) -> str:
    value = zlib.crc32(header.encode())
    for name in sorted(tensors):
        if version > 1:
            value = zlib.crc32(f"{version} {name} {tensors[name].dtype} {list(tensors[name].shape)}".encode(), value)
        if tensors[name].numel():
            value = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, value)
    return f"{value:08x}"
