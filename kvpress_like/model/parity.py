"""Deciding how a model can run, by its config and by comparing a few tokens with its own output."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..support.errors import attempt
from .attention import Call, MixerState, without_cudnn
from .cache import cache_in, fork
from .layers.mixers import find_mixers, state_in
from .layers.probe import MODEL_ERRORS, probe_layers
from .layers.temperature import reads_cache_length
from .runner import Change, ModelInfo, Runner, own_settings
from .shadow import body_of, foreign_code, shadow_of
from .sharing import Attend
from .weights.foreign import finish_loading

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
OTHER_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding", "mamba", "moe", "mlp"}
"""Kinds that leave a model's attention plain."""
N_CONTEXT, N_SEQUENCES, N_OWN = 4, 5, 3  # each sequence is the same context and then tokens of its own
EXACT, ROUNDED = 1e-3, 0.1  # the relative errors allowed in float32, and with half precision or quantised weights
REORDERED = 0.03  # and there for the same sequences in another order, which round almost alike


def examine(model: Any, device: torch.device, tune: Change = lambda shadow: None) -> ModelInfo:
    """Refuses a model that cannot run at all. An error in the model's own forward is the caller's.

    `tune` speeds up both sides of the comparison.
    """
    with torch.no_grad(), without_cudnn, own_settings(device):
        finish_loading(model, device)
        info = ModelInfo(device, probe_layers(model, device))
        with attempt(*MODEL_ERRORS):  # mixers that cannot run on their own leave the model to its cache
            info = replace(info, mixers=find_mixers(model, info.specs) if info.specs else ())
        parity = _ParityCheck(Runner(model, info, tuning=(tune,)))
        foreign = _foreign_attention(parity.runner)
        if (unsupported := foreign or _failure(parity.in_a_batch)) is None:
            stepwise = any(mixer.stepwise for mixer in info.mixers)
            return replace(info, plain_cache=parity.has_plain_cache(), stepwise=stepwise)
        cause = f" ({code})" if (code := foreign_code(model)) else ""
        stepwise = _failure(parity.on_its_cache) is not None
        if stepwise and (reason := _failure(lambda: parity.on_its_cache(step=1))):
            raise ValueError(f"{type(model).__name__} is not supported: {reason}{cause}")
        unpressable = foreign or _failure(parity.with_our_attention)
        bypassed = (
            f"its forward goes round our attention{cause}"
            if cause and not unpressable and parity.bypasses_us()
            else None
        )
    reasons = unsupported + cause, unpressable and unpressable + cause, bypassed
    return ModelInfo(device, info.specs, *reasons, stepwise, mixers=info.mixers)


def verify_hooks(model: Any, info: ModelInfo) -> None:
    """Refuse new hooks that do what `info`'s way of running the model cannot follow."""
    found = examine(model, info.device)
    worse = (None if info.unsupported_reason else found.unsupported_reason) or (
        None if info.unpressable_reason else found.unpressable_reason
    )
    if worse:
        raise ValueError(f"a hook that was added to {type(model).__name__} cannot be followed: {worse}")


def _foreign_attention(runner: Runner) -> str | None:
    """Why our attention cannot stand in for the model's."""
    if others := set(getattr(runner.config, "layer_types", None) or ()) - ATTENTION_LAYERS - OTHER_LAYERS:
        return f"it has {' and '.join(sorted(others))} layers"
    if getattr(runner.config, "alibi", False):
        return "it uses ALiBi"
    if not runner.specs:
        return "it has no attention that goes through Transformers' AttentionInterface"
    if len(runner.order) < len(runner.specs):
        return "its layers call attention more than once"
    return next((f"its attention takes {spec.foreign}" for spec in runner.specs if spec.foreign), None)


def _failure(test: Callable[[], str | None]) -> str | None:
    """An error counts against the model only if it comes again."""
    for _ in range(2):
        with attempt(*MODEL_ERRORS) as outcome:
            return test()
    return f"the parity check failed with {outcome.failure}"


class _ParityCheck:
    """Each test gives the reason why it failed, or None."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.own, vocab = runner, shadow_of(runner.model), runner.config.vocab_size
        runner.tune(self.own)
        ids = [(vocab // 3 + 7 * i) % vocab for i in range(N_CONTEXT + N_SEQUENCES * N_OWN)]
        self.context, self.sequences = (
            ids[:N_CONTEXT],
            [ids[at : at + N_OWN] for at in range(N_CONTEXT, len(ids), N_OWN)],
        )
        self.ids = torch.tensor([self.context + sequence for sequence in self.sequences], device=runner.device)
        self.whole = self.own(input_ids=self.ids, use_cache=True)
        self.expected, self.exact = self.whole.logits[:, N_CONTEXT:], _is_exact(runner)

    def has_plain_cache(self) -> bool:
        layers, specs = getattr(cache_in(self.whole), "layers", ()), self.runner.specs
        if self.runner.mixers or reads_cache_length(self.runner.config):
            return False
        return len(layers) == len(specs) and all(
            spec.source is None
            and getattr(layer.keys, "shape", ())[1::2] == (spec.n_heads, spec.key_size)
            and spec.window in (None, getattr(layer, "sliding_window", None))
            for layer, spec in zip(layers, specs, strict=True)
        )

    def in_a_batch(self) -> str | None:
        """The sequences side by side on one context. Any state that we miss would leak from each into the next."""
        if missed := state_in(cache_in(self.whole)).keys() - {mixer.index for mixer in self.runner.mixers}:
            return f"its layer {min(missed)} carries a state in a module of an unknown kind"
        past, state = self._read_context()
        positions = [*range(N_CONTEXT, N_CONTEXT + N_OWN)] * N_SEQUENCES

        def logits(sequences: list[list[int]]) -> Tensor:
            ids, attend = [token for sequence in sequences for token in sequence], self._attention(dict(past), N_OWN)
            states = [MixerState(N_OWN, state)] * N_SEQUENCES
            return self.runner.logits(ids, positions, None, [(len(ids), 0)], attend, states).unflatten(
                0, (N_SEQUENCES, -1)
            )

        if self._differ(found := logits(self.sequences), self.expected):
            return "the parity check gave other logits than the model's own"
        if not self.exact and self._differ(logits(self.sequences[::-1]).flip(0), found, REORDERED):
            return "in the parity check, each sequence changed the logits of the next"
        return None

    def on_its_cache(self, step: int = N_OWN) -> str | None:
        """Sequence after sequence, since state outside the cache would leak from one into the next."""
        if not hasattr(cache := self._context_cache(), "layers"):
            return "it does not keep a decoder's Cache"
        found = torch.stack([self._go_on(self.own, fork(cache), sequence, step) for sequence in self.ids])
        wrong = self._differ(found, self.expected)
        return "going on from its cache gave other logits than reading the whole text" if wrong else None

    def with_our_attention(self) -> str | None:
        """Our entries and attention, a sequence at a time."""
        cache, (past, state), found, expected = self._context_cache(), self._read_context(), [], []
        for sequence in self.ids:
            attend = self._attention(dict(past), 1)
            found.append(self.runner.read(sequence[N_CONTEXT:][:1], N_CONTEXT, 0, attend, state))
            expected.append(self._go_on(body_of(self.own), fork(cache), sequence[: N_CONTEXT + 1], 1))
        wrong = self._differ(torch.stack(found), torch.stack(expected))
        return "the parity check gave other results than the model's own" if wrong else None

    def bypasses_us(self) -> bool:
        """A replaced forward may call the original modules in a way that a shadow cannot redirect."""
        past: dict[int, Any] = {}
        self.runner.logits(self.context[:1], [0], None, [(1, 0)], self._attention(past, 1), [MixerState(1, {})])
        return len(past) < len(self.runner.specs)

    def _read_context(self) -> tuple[dict[int, Any], dict[int, Any]]:
        """Each layer's keys and values, and the mixers' state."""
        past, state = dict[int, Any](), dict[int, Any]()
        self.runner.read(self.context, 0, 0, self._attention(past, N_CONTEXT), new_state=state)
        return past, state

    def _context_cache(self) -> Any:
        return cache_in(body_of(self.own)(input_ids=self.ids[:1, :N_CONTEXT], use_cache=True))

    def _go_on(self, model: Any, cache: Any, ids: Tensor, step: int) -> Tensor:
        given = {"use_cache": True, self.runner.cache_keyword: cache}
        parts = torch.arange(N_CONTEXT, len(ids), device=ids.device).split(step)
        return torch.cat([model(input_ids=ids[part][None], position_ids=part[None], **given)[0][0] for part in parts])

    def _attention(self, past: dict[int, Any], own_length: int) -> Attend:
        """Attention as it is defined, of sequences end to end after the keys and values in `past`, which it extends."""

        def attend(layer: int, call: Call) -> Tensor:
            (queries, *new), params = call.tensors(), self.runner.params(layer, call)
            old = past.get(layer) or [part[:, :0] for part in new]
            keys, values = past[layer] = [torch.cat(pair, 1) for pair in zip(old, new, strict=True)]
            steps = torch.arange(-old[0].shape[1], queries.shape[2], device=keys.device)
            sequences, places = steps // own_length, steps.where(steps < 0, steps % own_length)
            distance = places[steps >= 0, None] - places
            seen = distance >= 0
            if params.window is not None:
                seen &= distance < params.reach(places[steps >= 0, None] + old[0].shape[1])
            seen &= (steps < 0) | (sequences[steps >= 0, None] == sequences)
            logits = params.logits(queries.float(), keys.float()).masked_fill(~seen, -torch.inf)
            total = logits.logsumexp(-1, keepdim=True)
            if params.sinks is not None:
                total = total.logaddexp(params.sinks.float().view(len(keys), -1, 1, 1))
            return ((logits - total).exp() @ values.float()[:, None]).to(values.dtype)

        return attend

    def _differ(self, found: Tensor, expected: Tensor, rounded: float = ROUNDED) -> bool:
        """Whether outputs [sequences, tokens, n] differ by more than rounding."""
        errors = relative_errors(found, expected)
        # In half precision a router's near tie can move single tokens a long way, but not one token of most sequences.
        worst, limit = (errors.max(), EXACT) if self.exact else (errors.median(0).values.max(), rounded)
        return bool(worst > limit)


def relative_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Of each vector [..., n], where `expected` is finite."""
    found, expected, finite = found.float(), expected.float(), expected.isfinite()
    errors = (found - expected).where(finite, 0).norm(dim=-1) / expected.where(finite, 0).norm(dim=-1).clamp(min=1e-9)
    return errors.nan_to_num(torch.inf)


def _is_exact(runner: Runner) -> bool:
    """Whether the model computes in full float32 or better, whatever its config or PyTorch's settings say."""
    model, steps = runner.model, torch.arange(64 * 64, dtype=torch.float32, device=runner.device).view(64, 64)
    plain = all(type(weight) is nn.Parameter and weight.dtype.itemsize >= 4 for weight in model.parameters())
    quantised = getattr(model, "is_quantized", False) or any("quant" in type(m).__module__ for m in model.modules())
    return plain and not quantised and bool((steps @ torch.eye(64, device=steps.device).float()).float().equal(steps))
