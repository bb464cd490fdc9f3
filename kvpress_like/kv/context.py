"""A compressed context: an immutable value that can be asked, saved and weighed."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..support.namesakes import ours
from . import file
from .bits import Bits
from .codec import Codec
from .config import CompressionConfig
from .encoded import with_codec
from .identity import ModelIdentity
from .segments import Layers
from .state import State, state_bytes
from .stored import rebuild, rebuild_codec
from .texts import Text


@dataclass(frozen=True, eq=False, repr=False)
class CompressedContext:
    """What a press kept of a context. An entry is one position of one KV head of one layer."""

    token_ids: tuple[int, ...]
    """The whole context, evicted or not, the chat template's opening included."""
    layers: Layers
    """By the model's layer number, in the order the layers run. A layer that shares another's keys is left out."""
    full_lengths: Sequence[int]
    """For each layer, the entries that a head would hold with no press."""
    next_position: int
    model: ModelIdentity
    closing: str
    enable_thinking: bool = False
    rope_length: int = 0
    """The text length that chose its RoPE frequencies, on a model where they follow the length; else 0."""
    decode_press: Any = None
    """The press, if it also acts while answering."""
    report: Mapping[str, Any] = field(default_factory=dict)
    """What the press measured or chose."""
    source: str | None = None
    """The file it was loaded from."""
    template: Mapping[str, Any] = field(default_factory=dict)
    """How a question joins on: see `ContextPrompt`."""
    config: CompressionConfig | None = None
    """The press and the size that made it. Files of formats 1 and 2 have none."""
    n_pressed: int = 0
    """The press has scored this many of the first tokens, and still has what it needs of them."""
    n_pinned: int = 0
    """The first tokens that stay whole where they fit: a chat's system message."""
    state: State = field(default_factory=dict)
    """On a hybrid model, the convolution and recurrent state of the layers that are not attention."""
    shared_layers: Sequence[Sequence[int]] = ()
    """Pairs of layer numbers: one that has no entries of its own, and the one whose entries it reads."""
    latent_size: int | None = None
    """If its entries are expanded from latents, the numbers that a token has in a layer of the model's own cache."""
    peaks: Mapping[str, int] = field(default_factory=dict)
    """About the most bytes that its latest prefill and its press took, beside the weights."""
    texts: Sequence[Text] = ()
    """Where the user's texts lie among the tokens. A chat's messages are not among them."""
    index: Any = None
    """For recall, once a question has needed it. Until then it may be that of the context that this has grown from."""

    holds_entries: ClassVar[bool] = True
    """Whether `layers` holds all of it, so that it can be saved and read onto."""

    def __post_init__(self) -> None:
        if not isinstance(vars(self)["layers"], Layers):
            vars(self)["layers"] = Layers(self.layers)

    def __getstate__(self) -> dict[str, Any]:
        """So that it can be pickled whatever its press holds."""
        return vars(self) | {
            "config": self.config and CompressionConfig.from_json(self.config.as_json()),
            "index": None,
        }

    @property
    def documents(self) -> list[str]:
        """The names of the documents that it holds, in order."""
        return [document.name for text in self.texts for document in text.documents]

    @property
    def index_bytes(self) -> int:
        """The memory of the index that finds its passages. It is built for the first question that recalls any."""
        return 0 if self.index is None else self.index.nbytes

    @property
    def chosen(self) -> tuple[str, ...]:
        """Which of "press" and "bits" the user has left to us."""
        return () if self.config is None else self.config.chosen

    @property
    def step_press(self) -> Any:
        """The press that the engine has to call after decode steps, adapted."""
        return ours(self.decode_press)

    @property
    def n_tokens(self) -> int:
        """The tokens that were read, evicted or not."""
        return len(self.token_ids)

    @property
    def end(self) -> int:
        """The original position of the next token. A press may have added entries after the last one."""
        return max(self.n_tokens, self.next_position)

    @property
    def n_entries(self) -> int:
        """The entries that were kept, over all layers and heads."""
        return sum(len(part.keys) for number in self.layers for part in self.layers.parts(number))

    @property
    def total_entries(self) -> int:
        """The entries that it would have with no press."""
        return sum(n * len(e.lengths) for n, e in zip(self.full_lengths, self.layers.first.values(), strict=True))

    @property
    def kept(self) -> float:
        """The share of those that it has."""
        return self.n_entries / self.total_entries if self.total_entries else 1.0

    @cached_property
    def nbytes(self) -> int:
        """The bytes of all the tensors it holds: keys and values, their positions and biases, and a hybrid's state.

        Segments that it shares with other contexts count in full.
        """
        return self.layers.own_bytes + sum(one.nbytes for one in self.layers.segments) + state_bytes(self.state)

    @property
    def bits(self) -> Bits | None:
        """The widths of its keys and values, or None if they are in the model's dtype."""
        return next((entries.bits for entries in self.layers.first.values()), None)

    @cached_property
    def codec(self) -> Codec | None:
        """The codec that stores its entries, if it has one other than `bits`."""
        return next((getattr(entries, "codec", None) for entries in self.layers.first.values()), None)

    def kept_positions(self, layer: int) -> list[Tensor]:
        """For each KV head of the model's layer, the original positions that it holds, in order."""
        sources = {pair[0]: pair[1] for pair in self.shared_layers}
        number = layer + max([*self.layers, *sources], default=0) + 1 if layer < 0 else layer
        number = number if number in self.layers else sources.get(number, number)
        if number not in self.layers:
            raise IndexError(f"layer {layer} holds no entries; the attention layers are {[*self.layers, *sources]}")
        parts = (part.original_positions().long().cpu().split(part.lengths) for part in self.layers.parts(number))
        return [torch.cat(head) for head in zip(*parts, strict=True)]

    @property
    def compression(self) -> dict[str, Any]:
        """The `compression` of a result."""
        full = [(n * len(e.lengths), e) for n, e in zip(self.full_lengths, self.layers.first.values(), strict=True)]
        full_bytes = sum(n * (e.keys.shape[1] + e.values.shape[1]) * e.keys.dtype.itemsize for n, e in full)
        if self.latent_size is not None:
            full_bytes = sum(n // len(e.lengths) * self.latent_size * e.keys.dtype.itemsize for n, e in full)
        total, bits = self.total_entries, self.bits and list(self.bits)
        choices: dict[str, Any] = {} if bits is None else {"bits": bits}
        choices |= {} if self.codec is None else {"codec": type(self.codec).__name__}
        if self.config is not None and self.chosen and (bits or self.n_entries < total):
            ratio = round((total - self.n_entries) / max(1, total), 4)
            choices |= {"chosen_press": self.config.description["press"], "chosen_ratio": ratio}
            choices |= {"chosen_bits": bits} if "bits" in self.chosen else {}
        return {
            **self.report,
            **choices,
            "context_tokens": self.n_tokens,
            "kept_entries": self.n_entries,
            "total_entries": total,
            "cache_bytes": self.nbytes,
            "full_bytes": full_bytes + state_bytes(self.state),
            **self.peaks,
        }

    @property
    def supports_rollback(self) -> bool:
        """Whether a sequence can take back tokens that it was fed, as speculation needs."""
        return self.decode_press is None and not self.state

    @cached_property
    def token_tensor(self) -> Tensor:
        return torch.tensor(self.token_ids, dtype=torch.long, device="cpu")

    @cached_property
    def token_text(self) -> str:
        """The ids as one character each, so that drafting can search them at the speed of `str.rfind`."""
        return "".join(map(chr, self.token_ids))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. An existing file is replaced only once the new one is complete."""
        file.write(path, vars(self))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> CompressedContext:
        """Read onto the CPU. The pipeline that is given it checks that the model is the one that made it."""
        fields = file.read(path)
        if (codec := fields.pop("codec")) is not None:
            fields["layers"] = with_codec(fields["layers"], rebuild_codec(codec, path))
        return CompressedContext(**fields | {"decode_press": rebuild(fields["decode_press"], path)}, source=str(path))

    def __repr__(self) -> str:
        return f"CompressedContext({self.n_tokens} tokens, {self.n_entries} entries, {self.nbytes} bytes)"
