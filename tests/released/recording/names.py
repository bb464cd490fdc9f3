"""The Python names that a release's docs show."""

import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import kvpress_like as kv
from kvpress_like.frontend import options
from kvpress_like.presses.registry import PRESSES

from ..api import declared, describe, spelled

EXPORTING = ["kvpress_like", "kvpress_like.evaluation", "kvpress_like.presses"]
DEFINING = ["kvpress_like.press", "kvpress_like.ratio", "kvpress_like.selection", "kvpress_like.utils"]
OTHERS = [
    "kvpress_like:TASK",
    "kvpress_like:__version__",
    "kvpress_like.cli:main",
    "kvpress_like.presses.learned.calibration:calibrate",
    "kvpress_like.presses.lukv_press:BUDGET_CURVE_URLS",
]
REFERENCE = Path(kv.__file__).parents[1] / "docs" / "api.md"


def exported():
    for name in EXPORTING:
        yield from (f"{name}:{item}" for item in importlib.import_module(name).__all__)
    for name in DEFINING:
        for item, value in vars(importlib.import_module(name)).items():
            if not item.startswith("_") and getattr(value, "__module__", None) == name:
                yield f"{name}:{item}"
    for name, module in sorted(sys.modules.items()):  # kvpress's module paths have no file
        if name.startswith("kvpress_like.presses.") and module.__spec__.origin is None:
            yield from (f"{name}:{item}" for item in vars(module) if item.endswith("Press"))
    yield from OTHERS


def members(cls):
    """The public ones that this package gives the class, less those of an exported base, which has its own entries."""
    bases = [base for base in cls.__mro__[1:] if base.__name__ in kv.__all__]
    inherited = {parent for base in bases for parent in base.__mro__}
    own = [one for one in cls.__mro__ if one not in inherited and one.__module__.startswith(kv.__name__)]
    names = {name for one in own for name in declared(one) if name == "__call__" or not name.startswith("_")}
    return sorted(name for name in names if not is_foreign(getattr(cls, name, None)))


def is_foreign(member):
    """Whether it is a method that another library has put into the class."""
    return inspect.isfunction(member) and not member.__module__.startswith(kv.__name__)


def api():
    """A class or function is described under its first name. Of its other names, only that they exist."""
    entries, seen = {}, set()
    for path in exported():
        value = pkgutil.resolve_name(path)
        entries[path] = {} if id(value) in seen else describe(path)
        if inspect.isclass(value) and id(value) not in seen:
            entries |= {f"{path}.{name}": describe(f"{path}.{name}") for name in members(value)}
        seen.add(id(value))
    sections = dict(re.findall(r"(?ms)^### `[\w.]*?(\w+)`$(.*?)(?=^##|\Z)", REFERENCE.read_text(encoding="utf-8")))

    def is_shown(path):
        name, _, member = path.partition(":")[2].partition(".")
        return path in OTHERS or (name in sections and (not member or re.search(rf"`{member}\b", sections[name])))

    del entries["kvpress_like:CompressedContext"]["arguments"]  # only the pipeline makes one
    return {path: entry for path, entry in entries.items() if is_shown(path)}


def presses():
    return {name: spelled(kv.make_press(name)) for name in PRESSES}


def lists():
    return {
        "__all__": {name: sorted(importlib.import_module(name).__all__) for name in EXPORTING},
        "task": kv.TASK,
        "call_options": sorted(options.CALL | {"batch_size"}),
        "compress_options": sorted(options.CONTEXT),
    }
