"""kvpress's module paths, one for each press, for a package that groups its presses by family."""

import importlib
import re
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

ONE_WORD = "AdaKV ChunkKV CriticalKV FastKVzip KeyDiff KVCompose KVgrad KVzap KVzip LagKV PyramidKV QFilter RestoreKV"
ONE_WORD += " SimLayerKV SnapKV ThinK"
IRREGULAR = {
    "CriticalAdaKVPress": "criticalkv_press",
    "ExpectedAttentionStatsPress": "expected_attention_with_stats",
    "LeverageScorePress": "leverage_press",
    "NonCausalAttnPress": "non_causal_attention_press",
}


def module_name(press: str) -> str:
    """The module in which kvpress defines the class of this name."""
    joined = re.sub(ONE_WORD.replace(" ", "|"), lambda word: word[0].capitalize(), press)
    return IRREGULAR.get(press) or re.sub("(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", joined).lower()


def alias_modules(package: str) -> None:
    """Make `package.<stem>_press` importable for each press in the package's `__all__`."""
    parent = sys.modules[package]
    for name in (name for name in parent.__all__ if name.endswith("Press")):
        stem = module_name(name)
        alias = sys.modules.setdefault(f"{package}.{stem}", module_from_spec(ModuleSpec(f"{package}.{stem}", None)))
        press = getattr(parent, name)
        vars(alias).update({name: press, "__getattr__": _finder(alias.__name__, press.__module__, package)})
        setattr(parent, stem, alias)


def _finder(alias: str, *homes: str) -> Any:
    """kvpress's modules also hold their constants and whatever they import, and users import those from there."""

    def find(name: str) -> Any:
        for home in () if name.startswith("__") else (*homes, "..utils", "."):
            module = importlib.import_module(home, __package__)
            if hasattr(module, name):
                return getattr(module, name)
        raise AttributeError(f"module {alias!r} has no attribute {name!r}")

    return find
