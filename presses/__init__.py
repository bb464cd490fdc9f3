"""The compression methods, by family. docs/presses.md compares them."""

from kvpress_like.press import BasePress, ScorerPress

from .budgets.adakv import AdaKVPress
from .reconstruction.kvzip import KVzipPress
from .registry import make_press
from .scorers.attention import SnapKVPress, TOVAPress
from .scorers.baselines import RandomPress, StreamingLLMPress
from .scorers.expected import ExpectedAttentionPress
from .scorers.keys import KeyDiffPress, KnormPress

__all__ = [
    "AdaKVPress",
    "BasePress",
    "ExpectedAttentionPress",
    "KVzipPress",
    "KeyDiffPress",
    "KnormPress",
    "RandomPress",
    "ScorerPress",
    "SnapKVPress",
    "StreamingLLMPress",
    "TOVAPress",
    "make_press",
]
