"""Presses by name: those of kvpress's evaluation, and one for each class that it leaves out."""

import inspect
import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from kvpress_like.kv.codec import Codec
from kvpress_like.kv.selector import Selector
from kvpress_like.press import BasePress
from kvpress_like.support.checks import check_type, suggest
from kvpress_like.support.namesakes import ours, theirs

from .budgets.adakv import AdaKVPress
from .budgets.critical import CriticalAdaKVPress, CriticalKVPress
from .budgets.dms import DMSPress
from .budgets.layers import SimLayerKVPress
from .budgets.pyramid import PyramidKVPress
from .codecs.kivi import KIVICodec
from .codecs.transform import TransformCodec
from .decoding.cam import CAMPress
from .decoding.periodic import CompressionRatioDecodingPress, DecodingPress
from .decoding.phases import PrefillDecodingPress
from .fitting.auto import AutoPress
from .fitting.cartridge import CartridgePress
from .fitting.fitted import FittedPress
from .learned.duo import DuoAttentionPress
from .learned.fastkvzip import FastKVzipPress
from .learned.kvzap import KVzapPress
from .learned.lukv import LUKVPress
from .learned.qfilter import QFilterPress
from .learned.restorekv import RestoreKVPress
from .learned.statistics import ExpectedAttentionStatsPress
from .reconstruction.kvcompose import KVComposePress
from .reconstruction.kvgrad import KVgradPress
from .reconstruction.kvzip import KVzipPress
from .rewriting.merging import MergingPress
from .rewriting.rerotation import KeyRerotationPress
from .rewriting.think import ThinKPress
from .scorers.attention import ObservedAttentionPress, SnapKVPress, TOVAPress
from .scorers.baselines import PromptWindowPress, RandomPress, StreamingLLMPress
from .scorers.compactor import CompactorPress, LeverageScorePress, NonCausalAttnPress
from .scorers.cur import CURPress
from .scorers.expected import CapPress, ExpectedAttentionPress
from .scorers.keys import KeyDiffPress, KnormPress
from .scorers.lagkv import LagKVPress
from .scorers.redundancy import RKVPress
from .selectors import QuestSelector, TopKSelector
from .wrappers.chunkkv import ChunkKVPress, EntropyGatedChunkKVPress
from .wrappers.composed import ComposedPress
from .wrappers.finch import FinchPress
from .wrappers.parts import BlockPress, ChunkPress
from .wrappers.windows import SlidingWindowPress

PRESSES: dict[str, Callable[[], BasePress | None]] = {
    "adakv_compactor": lambda: AdaKVPress(CompactorPress()),
    "adakv_snapkv": lambda: AdaKVPress(SnapKVPress()),
    "auto": AutoPress,
    "block_keydiff": lambda: BlockPress(KeyDiffPress()),
    "cam_adakv_snapkv": lambda: CAMPress(AdaKVPress(SnapKVPress())),
    "cam_knorm": lambda: CAMPress(KnormPress()),
    "cam_streaming_llm": lambda: CAMPress(StreamingLLMPress()),
    "cam_tova": lambda: CAMPress(TOVAPress()),
    "cap": CapPress,
    "cartridge": CartridgePress,
    "chunk_keydiff": lambda: ChunkPress(KeyDiffPress()),
    "chunkkv": lambda: ChunkKVPress(SnapKVPress()),
    "compactor": CompactorPress,
    "critical_adakv_expected_attention": lambda: CriticalAdaKVPress(ExpectedAttentionPress(use_vnorm=False)),
    "critical_adakv_snapkv": lambda: CriticalAdaKVPress(SnapKVPress()),
    "critical_expected_attention": lambda: CriticalKVPress(ExpectedAttentionPress(use_vnorm=False)),
    "critical_snapkv": lambda: CriticalKVPress(SnapKVPress()),
    "cur": CURPress,
    "decoding_adakv_expected_attention_e2": lambda: DecodingPress(AdaKVPress(ExpectedAttentionPress(epsilon=1e-2))),
    "decoding_adakv_snapkv": lambda: DecodingPress(AdaKVPress(SnapKVPress())),
    "decoding_keydiff": lambda: DecodingPress(KeyDiffPress()),
    "decoding_knorm": lambda: DecodingPress(KnormPress()),
    "decoding_prompt_window": lambda: DecodingPress(PromptWindowPress(), 128),
    "decoding_qfilter": lambda: DecodingPress(QFilterPress()),
    "decoding_ratio_keydiff": lambda: CompressionRatioDecodingPress(KeyDiffPress()),
    "decoding_rkv": lambda: DecodingPress(RKVPress(), 128),
    "decoding_snapkv": lambda: DecodingPress(SnapKVPress()),
    "decoding_streaming_llm": lambda: DecodingPress(StreamingLLMPress()),
    "decoding_tova": lambda: DecodingPress(TOVAPress()),
    "duo_attention": DuoAttentionPress,
    "duo_attention_on_the_fly": lambda: DuoAttentionPress(on_the_fly_scoring=True),
    "entropy_gated_chunkkv": lambda: EntropyGatedChunkKVPress(SnapKVPress()),
    "expected_attention": lambda: AdaKVPress(ExpectedAttentionPress(epsilon=1e-2)),
    "expected_attention_stats": ExpectedAttentionStatsPress,
    "fastkvzip": FastKVzipPress,
    "finch": FinchPress,
    "fitted": FittedPress,
    "keydiff": KeyDiffPress,
    "knorm": KnormPress,
    "kvcompose": KVComposePress,
    "kvcompose_unstructured": lambda: KVComposePress(structured=False),
    "kvgrad": KVgradPress,
    "kvzap_linear": lambda: DMSPress(KVzapPress(model_type="linear"), threshold=-4),
    "kvzap_mlp": lambda: DMSPress(KVzapPress(model_type="mlp"), threshold=-4),
    "kvzap_mlp_head": lambda: KVzapPress(model_type="mlp"),
    "kvzap_mlp_layer": lambda: AdaKVPress(KVzapPress(model_type="mlp")),
    "kvzip": KVzipPress,
    "kvzip_plus": lambda: KVzipPress(kvzip_plus_normalization=True),
    "lagkv": LagKVPress,
    "leverage_score": LeverageScorePress,
    "lukv": LUKVPress,
    "merging_expected_attention": lambda: MergingPress(ExpectedAttentionPress(epsilon=1e-2)),
    "merging_knorm": lambda: MergingPress(KnormPress()),
    "merging_kvzap_mlp": lambda: MergingPress(KVzapPress(model_type="mlp")),
    "merging_snapkv": lambda: MergingPress(SnapKVPress()),
    "no_press": lambda: None,
    "non_causal_attention": NonCausalAttnPress,
    "observed_attention": ObservedAttentionPress,
    "prefill_decoding_keydiff": lambda: PrefillDecodingPress(KeyDiffPress(), DecodingPress(KeyDiffPress())),
    "prompt_window": PromptWindowPress,
    "pyramidkv": PyramidKVPress,
    "qfilter": QFilterPress,
    "random": RandomPress,
    "rerotation_snapkv": lambda: KeyRerotationPress(SnapKVPress()),
    "rerotation_streaming_llm": lambda: KeyRerotationPress(StreamingLLMPress()),
    "RestoreKV": RestoreKVPress,
    "RestoreKV_plus": lambda: RestoreKVPress(kvzip_plus_normalization=True),
    "rkv": RKVPress,
    "simlayerkv": SimLayerKVPress,
    "snap_think": lambda: ComposedPress([SnapKVPress(), ThinKPress()]),
    "snapkv": SnapKVPress,
    "streaming_llm": StreamingLLMPress,
    "think": ThinKPress,
    "tova": TOVAPress,
}
CODECS = {"kivi": KIVICodec, "transform": TransformCodec}
SELECTORS = {"quest": QuestSelector, "topk": TopKSelector}
WINDOWS = "sliding_windows"


def canonical_name(name: str) -> str:
    """The registry's spelling of a name, whatever its letter case and hyphens."""
    names = {known.lower(): known for known in PRESSES}
    typed = name.strip().lower().replace("-", "_")
    if typed not in names:
        raise ValueError(f"unknown press {name!r}{suggest(typed, names) or '; `kvpress-like presses` lists them'}")
    return names[typed]


def make_press(name: str, compression_ratio: float | None = None, **options: Any) -> BasePress | None:
    """A new press; None for "no_press". Each option goes to the outermost press that has an argument of its name.

    With `sliding_windows=True` it comes inside a `SlidingWindowPress`.
    """
    press = PRESSES[canonical_name(name)]()
    if press is None:
        if compression_ratio or options:
            raise ValueError("no_press takes no ratio and no options")
        return None
    return configured(press, name, compression_ratio, options)


def configured(press: BasePress, name: str, compression_ratio: float | None, options: dict[str, Any]) -> BasePress:
    """Sets the options on this very press. `name` is for messages."""
    windows = options.pop(WINDOWS, False)
    for option, value in options.items():
        owners = {
            field.name: theirs(one) for one in reversed(ours(press).family()) for field in fields(one) if field.init
        }
        if option not in owners:
            raise ValueError(f"the press {name!r} has no option {option!r}{suggest(option, owners)}")
        if isinstance(getattr(owners[option], option), bool):  # "no", from a command line, would count as true
            check_type(option, value, bool, "True or False")
        setattr(owners[option], option, value)
    if compression_ratio is not None:
        if not ours(press).has_ratio:
            own = ", ".join(
                f.name for f in fields(press) if f.init and not isinstance(getattr(press, f.name), BasePress)
            )
            raise ValueError(f"the press {name!r} takes no ratio; its options are {own}")
        press = ours(press).with_ratio(compression_ratio)
    ours(press).validate_all()
    return with_windows(press, windows)


def with_windows(press: BasePress, wanted: Any) -> BasePress:
    check_type(WINDOWS, wanted, bool, "True or False")
    return SlidingWindowPress(press) if wanted else press


def describe(name: str) -> str:
    """One line: what the name builds, and the first sentence of that class's documentation."""
    press = PRESSES[canonical_name(name)]()
    if press is None:
        return "The full cache."
    summary = (inspect.getdoc(press) or "").partition("\n")[0].partition(". ")[0].removesuffix(".")
    return f"{spelled(press)}: {summary}."


def spelled(value: Any) -> str:
    """A press, a codec or a selector as a short call, with only the arguments that differ from the defaults."""
    if isinstance(value, list | tuple):
        return ", ".join(map(spelled, value))
    if not isinstance(value, BasePress | Codec | Selector):
        return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__
    found = ((f, getattr(value, f.name, f.default)) for f in fields(value) if f.init)
    given = [(f.name, item) for f, item in found if repr(item) != repr(f.default)]
    arguments = [
        spelled(item) if isinstance(item, BasePress | list) else f"{key}={spelled(item)}" for key, item in given
    ]
    name = re.sub("(?<=.)(Press|Codec|Selector)$", "", type(value).__name__)
    return name + (f"({', '.join(arguments)})" if arguments else "")
