"""Compressed contexts that live in a Transformers `Cache`, and the sequences that answer from them."""

import os
from collections.abc import Hashable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from ...backends.base import Backend
from ...compress.method import Method
from ...engine.batch import Batch, batch_class
from ...engine.step import Calls, StepInput
from ...internals.pytorch import write_count
from ...kv.context import CompressedContext
from ...kv.needs import Needs
from ...kv.stored import snapshot
from ...model.attention import Pass, running, without_cudnn
from ...model.cache import cache_in, fork, nbytes
from ...model.runner import Runner
from ...model.shadow import shadow_of
from ...support.namesakes import ours
from .hooks import opened
from .layers import kept_of
from .model_call import PressScope


@dataclass(frozen=True, eq=False, repr=False)
class SharedContext(CompressedContext):
    """Its tensors are also those of the cache that the caller gave."""

    shared: Sequence[tuple[Tensor, int]] = ()
    """Each with its count of writes."""

    def check_intact(self) -> None:
        if any(write_count(tensor) != count for tensor, count in self.shared):
            raise ValueError("the cache that was given with this context has been overwritten since: compress it again")

    def save(self, path: str | os.PathLike[str]) -> None:
        self.check_intact()
        super().save(path)


@dataclass(frozen=True, eq=False, repr=False)
class CacheContext(SharedContext):
    """`layers` has only the entries' positions. Their keys and values are in `cache`, which nobody else holds."""

    cache: Any = None
    """None for an empty context."""
    full_bytes: int = 0
    placement: Any = None
    shadow: Any = None
    """The modules that a user's hook has seen, and may have left something on."""
    spare: Method | None = None
    """A copy of a press with a hook of its own, as the prefill left it."""

    holds_entries: ClassVar[bool] = False

    @property
    def supports_rollback(self) -> bool:
        return False

    @property
    def step_press(self) -> None:
        """Its hooks call the press."""

    @cached_property
    def nbytes(self) -> int:
        return nbytes(self.cache)

    @property
    def compression(self) -> dict[str, Any]:
        return super().compression | {"full_bytes": self.full_bytes}

    def save(self, path: str | os.PathLike[str]) -> None:
        raise ValueError(
            "this context cannot be saved, because it is held in a Transformers Cache: it was made with cache=, "
            "by a press that overrides forward_hook, or by a model that runs only on such a cache"
        )

    def open_sequence(self, runner: Runner, seed: int | None, others: Iterable["CacheSequence"]) -> "CacheSequence":
        press, cache, shadow = self.decode_press, fork(self.cache), runner.cache_shadow
        if press is None and cache is not None:
            cache.layers = [
                _Forked(one) if type(one) is DynamicLayer and one.get_seq_length() else one for one in cache.layers
            ]
        if press is not None and ours(press).needs & Needs.HOOK:
            # A hook may keep state on the modules or on itself, which sequences that run side by side must not share.
            shadow = shadow_of(self.shadow or shadow)
            press = snapshot(self.spare, with_state=True) if any(r.scope.press is press for r in others) else press
        return CacheSequence(runner, shadow, cache, PressScope(press, seed=seed, prefilling=False))


class CacheBatch(Batch):
    """Its sequences run one after another."""

    shares_calls = False

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.sequences: dict[Hashable, CacheSequence] = {}

    def calls(self, inputs: Sequence[StepInput]) -> Calls:
        for one in inputs:
            assert isinstance(one.context, CacheContext)
            if one.sequence not in self.sequences:
                self.sequences[one.sequence] = one.context.open_sequence(self.runner, one.seed, self.sequences.values())
            yield [one] * one.n_logits, self.sequences[one.sequence].step(one, one.rope_length(self.runner))

    def nbytes(self, sequence: Hashable, context: CompressedContext, n_tail: int) -> int:
        return self.sequences[sequence].nbytes

    def release(self, sequence: Hashable) -> None:
        self.sequences.pop(sequence, None)


batch_class.register(CacheContext, lambda context: CacheBatch)


@dataclass
class CacheSequence:
    """It makes its own model calls, on its own fork of its context's cache."""

    runner: Runner
    shadow: Any
    cache: Any
    scope: PressScope

    @property
    def nbytes(self) -> int:
        return nbytes(self.cache)

    def step(self, given: StepInput, rope_length: int) -> Tensor:
        runner, self.scope.rope_length, logits = self.runner, rope_length, []
        inputs = torch.tensor([given.tokens, given.positions], device=runner.device)
        keep = {"logits_to_keep": given.n_logits} if runner.keeps_logits else {}
        pressed = self.scope.press is not None or any(map(kept_of, getattr(self.cache, "layers", ())))
        with without_cudnn, opened(runner, self.shadow, self.scope) if pressed else nullcontext():
            for ids, positions in inputs[:, None].split(1 if runner.info.stepwise else len(given.tokens), 2):
                with running(Pass(rope_lengths=[(ids.shape[1], rope_length)])):
                    cache = {runner.cache_keyword: self.cache}
                    output = self.shadow(input_ids=ids, position_ids=positions, use_cache=True, **cache, **keep)
                self.cache = cache_in(output) if self.cache is None else self.cache
                logits.append(output.logits[0])
        return torch.cat(logits)[-given.n_logits :]


class _Forked(DynamicLayer):
    """Shares a dense layer's tensors for good, and holds only what is added, so that many can be alive at once."""

    def __init__(self, layer: Any) -> None:
        self.__dict__.update(vars(layer))
        self.added = self.keys[:, :, :0], self.values[:, :, :0]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.added = torch.cat([self.added[0], keys], 2), torch.cat([self.added[1], values], 2)
        return torch.cat([self.keys, self.added[0]], 2), torch.cat([self.values, self.added[1]], 2)

    def get_seq_length(self) -> int:
        return self.keys.shape[2] + self.added[0].shape[2]
