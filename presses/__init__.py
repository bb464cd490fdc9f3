"""The compression methods, by family. docs/presses.md compares them."""

from kvpress_like.press import BasePress, ScorerPress

from .budgets.adakv import AdaKVPress
from .reconstruction.kvgrad import KVgradPress
from .reconstruction.kvzip import KVzipPress
from .registry import make_press
from .rewriting.rerotation import KeyRerotationPress
from .scorers.attention import SnapKVPress, TOVAPress
from .scorers.baselines import RandomPress, StreamingLLMPress
from .scorers.expected import ExpectedAttentionPress
from .scorers.keys import KeyDiffPress, KnormPress

__all__ = [
    "AdaKVPress",
    "BasePress",
    "ExpectedAttentionPress",
    "KVgradPress",
    "KVzipPress",
    "KeyDiffPress",
    "KeyRerotationPress",
    "KnormPress",
    "RandomPress",
    "ScorerPress",
    "SnapKVPress",
    "StreamingLLMPress",
    "TOVAPress",
    "make_press",
]
