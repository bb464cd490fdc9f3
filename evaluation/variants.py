"""The presses and ratios of a sweep."""

import hashlib
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kvpress_like.compress.limits import check_config
from kvpress_like.compress.method import Method
from kvpress_like.compress.options import PrefillOptions
from kvpress_like.config import FITTING
from kvpress_like.kv.config import CompressionConfig
from kvpress_like.kv.selector import Selector
from kvpress_like.kv.stored import snapshot
from kvpress_like.press import BasePress
from kvpress_like.support.checks import check_type
from kvpress_like.support.defaults import DEFAULT_RATIO, RECALL_TOKENS
from kvpress_like.support.namesakes import ours

from ..presses.identity import identity_of
from ..presses.own import build_codec, build_press, build_selector, is_own, resolve
from ..presses.registry import configured
from .config import SIZES, EvalConfig
from .names import AUTO, FULL, RETRIEVAL, ROUNDED
from .retrieval import OpeningPress
from .sizes import Size
from .specs import PartSpec, PressSpec
from .store import name_of, variant_key
from .versions import versions

DEFAULT = "default"  # the press that the pipeline chooses for each context
BITS_BESIDE_EVICTION = "6,4"


@dataclass(frozen=True)
class Entry:
    """A variant, and how records name it."""

    spec: PressSpec
    variant: CompressionConfig
    ratio: float | None
    size: Size | None = None
    """With one, the variant is complete only once a context's length is known: see `sizes.py`."""
    labels: Mapping[str, Any] = field(default_factory=dict)
    """The rest of its name: `bits`, `codec`, `selector`, `recall`, and a selector's `budget`."""
    selector: Selector | None = None

    @cached_property
    def name(self) -> dict[str, Any]:
        fields = {"press": self.spec.label, "ratio": self.ratio, "budget": self.variant.budget, **self.labels}
        return name_of(fields | (vars(self.size) if self.size else {}))

    def describe(self) -> dict[str, Any]:
        made = {"name": self.spec.name, "options": self.spec.options, "repr": repr(self.variant.press)}
        return self.name | made | versions([*self.variant.family, *filter(None, (self.variant.codec, self.selector))])

    def labelled(self, **labels: Any) -> "Entry":
        return replace(self, labels={**self.labels, **labels})

    def stored(self, form: str | PartSpec | None) -> "Entry":
        """In these bits, or with this codec."""
        if isinstance(form, PartSpec):
            codec = build_codec(form.name, **form.options) if form.made is None else form.made
            return replace(self, variant=replace(self.variant, codec=codec)).labelled(codec=form.label)
        return replace(self, variant=replace(self.variant, bits=form)).labelled(bits=form)

    def selecting(self, part: PartSpec | None) -> "Entry":
        if part is None:
            return self
        selector = build_selector(part.name, **part.options) if part.made is None else part.made
        check_type("a selector", selector, Selector, "a name or an object such as QuestSelector()")
        return replace(self, selector=selector).labelled(selector=part.label)


def _unpressed(label: str) -> Entry:
    return Entry(PressSpec(name=FULL, label=label), CompressionConfig(), None)


def _sizes(config: EvalConfig) -> list[Size]:
    ceilings = (Size(max_cache_bytes=size) for size in dict.fromkeys(config.max_cache_bytes))
    return [*(Size(size_share=share) for share in config.memory_shares), *ceilings]


def _sets(part: PartSpec, name: str) -> bool:
    """Whether the user has set this field, which the run's sizes would otherwise."""
    return name in part.options or getattr(part.made, name, None) != getattr(type(part.made), name, None)


def _stored(entries: Sequence[Entry], config: EvalConfig) -> list[Entry]:
    """The presses' entries at each width and with each codec, after those of the full cache."""
    sizes, forms = [] if config.eviction_only else _sizes(config), [*config.bits, *config.codecs]
    found = [replace(_unpressed(ROUNDED), size=size) for size in sizes]
    if not sizes or not all(entry.size for entry in entries):
        found += map(_unpressed(ROUNDED).stored, config.bits)
    for codec in config.codecs:
        alone = _unpressed(codec.label).stored(codec)
        found += [replace(alone, size=size) for size in sizes if not _sets(codec, "compression_ratio")] or [alone]
    for entry in entries:
        own: list[Any] = [None, *(forms or [BITS_BESIDE_EVICTION])] if entry.size and sizes else forms
        if entry.spec.bits is not None or entry.spec.codecs is not None:
            own = [*(entry.spec.bits or ()), *(entry.spec.codecs or ())]
        found += map(entry.selecting(entry.spec.selector).stored, own or [None])
    return found


def _recalling(entry: Entry, config: EvalConfig) -> list[Entry]:
    """Unless it is swept, only the default press and plain retrieval recall anything."""
    usual: Any = {DEFAULT: AUTO, RETRIEVAL: RECALL_TOKENS}.get(entry.spec.name, 0)
    counts = config.recalls if entry.spec.recalls is None else entry.spec.recalls
    return [entry.labelled(recall=count) for count in counts or [usual]]


def _selections(part: PartSpec, config: EvalConfig) -> list[Entry]:
    """On the full cache. Unless it has a budget of its own, the run's sizes say how much it reads."""
    entry = _unpressed(part.label).selecting(part)
    if _sets(part, "budget"):
        return [entry]
    return [
        *(replace(entry, ratio=ratio) for ratio in config.ratios),
        *(entry.labelled(budget=budget) for budget in config.budgets),
        *(replace(entry, size=size) for size in _sizes(config)),
    ] or [entry]


def _sets_ratio(spec: PressSpec) -> bool:
    return "compression_ratio" in spec.options or (spec.press is not None and bool(ours(spec.press).target_ratio))


def _built(spec: PressSpec) -> BasePress | None:
    if spec.press is None:
        return build_press(spec.name, **spec.options)
    options = dict(spec.options)
    return configured(snapshot(spec.press), spec.name, options.pop("compression_ratio", None), options)


def _entries(spec: PressSpec, press: Any, config: EvalConfig) -> list[Entry]:
    own, method = spec.ratios is not None or spec.budgets is not None, ours(press)
    if not own and (not method.has_ratio or _sets_ratio(spec)):
        return [Entry(spec, CompressionConfig(press), press.compression_ratio if method.has_ratio else None)]
    ratios, budgets = (spec.ratios or [], spec.budgets or []) if own else (config.ratios, config.budgets)
    sizes = [] if own else _sizes(config)
    if not ratios and not budgets and not sizes:
        if not method.has_ratio:
            return [Entry(spec, CompressionConfig(press), None)]
        ratios = [press.compression_ratio or DEFAULT_RATIO]
    return [
        *(Entry(spec, CompressionConfig(method.with_ratio(ratio)), ratio) for ratio in ratios),
        *(Entry(spec, CompressionConfig(method.with_ratio(0.0), budget), None) for budget in budgets),
        *(Entry(spec, CompressionConfig(method.with_ratio(0.0), None, s.max_cache_bytes), None, size=s) for s in sizes),
    ]


def _pressed(spec: PressSpec, config: EvalConfig) -> list[Entry]:
    if spec.name in (DEFAULT, RETRIEVAL) and spec.options:
        raise ValueError(f"The {spec.name} press takes no options: name the press that they are for.")
    if spec.name == DEFAULT:
        return [
            replace(one, variant=replace(one.variant, chosen=("press",))) for one in _entries(spec, FITTING, config)
        ]
    press = OpeningPress() if spec.name == RETRIEVAL else _built(spec)
    return [] if press is None else _entries(spec, press, config)


def sweep(config: EvalConfig) -> list[Entry]:
    """`no_press`, then each press at each ratio, budget and size. One without a ratio runs once, as configured.

    With `bits` or `codecs`, all but the first run in each of those forms, and so does the full cache. A size is reached
    in three ways: by eviction, by quantization, and by both. Each press runs with each of `recalls`.
    """
    swept = any(getattr(config, name) for name in SIZES)
    unclaimed = swept and not (config.selectors or (config.codecs and config.memory_shares))
    specs = config.presses or [PressSpec(name=DEFAULT, label=DEFAULT)] * unclaimed
    pressed = [one for spec in specs for entry in _pressed(spec, config) for one in _recalling(entry, config)]
    if config.recalls and not pressed:
        raise ValueError("recall reads again what a press has evicted: give a press or a size.")
    selections = [entry for part in config.selectors for entry in _selections(part, config)]
    entries = [replace(_unpressed(FULL), ratio=0.0), *_stored(pressed, config), *selections]
    if swept and not any(e.ratio in config.ratios or e.name["budget"] in config.budgets or e.size for e in entries):
        raise ValueError("None of these presses takes the ratio or budget: each has none, or sets its own.")
    keys = [variant_key(entry.name) for entry in entries]
    for entry, key in zip(entries, keys, strict=True):
        if keys.count(key) > 1:
            raise _same_label(entry.spec.label)
        check_config(entry.variant, PrefillOptions())
        if hasattr(entry.variant.press, "delimiter_token") and not config.query_aware:
            raise ValueError(f"{entry.spec.label} scores the context by the question: add --query-aware.")
    return entries


def press_files(config: EvalConfig) -> dict[str, str]:
    """Digests of the user's own code and objects, and of files named in options: a changed one is another run."""
    paths, objects = {}, dict[str, str]()
    if config.metric_function is not None:
        objects[str(config.metric)] = identity_of(config.metric_function)
    elif config.own_metric():
        paths[str(config.metric)] = _file_of(str(config.metric))
    specs: list[PressSpec | PartSpec] = [*config.presses, *config.parts]
    for spec in specs:
        made = spec.made if isinstance(spec, PartSpec) else _at_zero(spec.press)
        if made is not None:
            if objects.setdefault(spec.label, digest := identity_of(made)) != digest:
                raise _same_label(spec.label)
        elif is_own(spec.name):
            paths[spec.name] = _file_of(spec.name)
        paths |= {value: value for value in spec.options.values() if isinstance(value, str)}
    return objects | {name: _digest([Path(path)]) for name, path in paths.items() if path and Path(path).is_file()}


def _file_of(name: str) -> str | None:
    return getattr(inspect.getmodule(resolve(name)), "__file__", None)


def _at_zero(press: Any) -> Any:
    return ours(press).with_ratio(0.0) if press is not None and ours(press).has_ratio else press


def _same_label(label: str) -> ValueError:
    return ValueError(f"Two presses, codecs or selectors are both called {label!r}: give one another label or class.")


def loaded_files(entries: Sequence[Entry]) -> dict[str, str]:
    """Digests of what learned presses have loaded, so that a resumed run never mixes two calibrations."""

    def sources(press: Method) -> list[Path]:
        own = getattr(press, "source", None)
        inner = [path for one in press.members for path in sources(one)]
        return [Path(own), *inner] if isinstance(own, str | Path) and Path(own).exists() else inner

    found = {entry.spec.label: sources(entry.variant.method) for entry in entries if entry.variant.press}
    return {label: _digest(paths) for label, paths in found.items() if paths}


def _digest(paths: Sequence[Path]) -> str:
    """Of files, and of the files in folders."""
    digest = hashlib.sha256()
    for path in (one for top in paths for one in [top, *sorted(top.glob("*"))] if one.is_file()):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
