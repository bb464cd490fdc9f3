"""Write docs/api.md from the docstrings: `python -m docs.make_api`, in the repository's root.

Docstrings and annotations are read from the package's own source text. So the page shows no module in which an object
happens to be defined, and nothing that a class inherits from Transformers.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import kvpress_like as kv
from kvpress_like.prefill import Prefill
from kvpress_like.press import WrapperPress

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

<!-- Made from the docstrings by `python -m docs.make_api`. Edit those, not this page. -->

Look up a class or a function here. For examples, start with [the pipeline](pipeline.md) or
[writing a press](writing-a-press.md).

In tensor shapes, H is the number of KV heads, G the query heads per KV head, N the entries per head, T the tokens just
read, t a block of those tokens, d the head size (dv for values), D the hidden size and B the batch size.
"""
# These classes also have members for the package's own use, so the public ones are named. Others show all they define.
MEMBERS = {
    "KVPressTextGenerationPipeline": "__call__ stream compress compress_many extend update join chat score check "
    "backend",
    "CompressedContext": "token_ids n_tokens n_entries nbytes compression report source kept_positions save load "
    "documents index_bytes",
    "CompressionConfig": "press budget max_cache_bytes bits codec",
    "BasePress": "own_needs press_layer press_context press_step validate post_init_from_model chunkable apply needs "
    "has_ratio with_ratio __call__ compress forward_hook",
    "ScorerPress": "score_layer score_reads_ratio scores score",
    "WrapperPress": "press compression_ratio",
    "Layer": "keys values positions bias marks lengths length width present heads n_seen tokens site memo attention "
    "plain_keys plain_queries generator keep marked moved pack",
    "Tokens": "queries hidden positions",
    "LayerInfo": "index module",
    "Prefill": "token_ids report memo layer with_layers replay",
    "Codec": "encode encode_layers decode plain_keys validate method_version",
    "Selector": "budget select summarize validate method_version",
    "KVzapConfig": "",
    "KVzapModel": "",
}
# What a user calls or reads on a built-in press, where it has one.
PRESS_MEMBERS = ("update_model_and_tokenizer", "delimiter_token", "register_prompt_ids", "compression_ratios", "source")
# Classes that a user is handed and never imports.
HANDED = {
    "KVPressTextGenerationPipeline": {
        "Stream": "`pipe.stream` returns it.",
        "Timing": "`compress_many` returns it.",
        "BackendStatus": "The type of `pipe.backend`.",
    },
    "Layer": {"Tokens": "The type of `layer.tokens`.", "LayerInfo": "The type of `layer.site`."},
    "Prefill": {"Replayed": "`prefill.replay` passes it to `observe`."},
}
CONSTANTS = {"SUPPORTED_MODELS": "kvpress's tuple of model classes. It limits nothing: see [models](models.md)."}
NOTES = {"Prefill": "`prefill.runner.pressed` lists the indices of the layers to compress. Pass them to `layer`."}
MODULES = ("selection", "ratio", "utils", "evaluation")
WIDTH = 120

Member = tuple[ast.stmt, str]
"""A definition in a class's body, and its docstring."""


@functools.cache
def definition(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def is_ours(thing: Any) -> bool:
    return getattr(thing, "__module__", "").partition(".")[0] == kv.__name__


def find_class(name: str) -> type:
    """A class of the package, in whichever module it is defined."""
    for path, module in list(sys.modules.items()):
        found = vars(module).get(name) if path.startswith(f"{kv.__name__}.") else None
        if isinstance(found, type) and is_ours(found):
            return found
    raise LookupError(f"the package has no class {name}: update HANDED and MEMBERS in {Path(__file__).name}")


def members(cls: type) -> dict[str, Member]:
    """What the class and its bases in this package define. An override with no docstring has its base's."""
    found: dict[str, Member] = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        for node, following in pairwise([*definition(base).body, None]):
            match node:
                case ast.FunctionDef(name=name):
                    if any(ast.unparse(one).endswith(".setter") for one in node.decorator_list):
                        continue
                    doc = ast.get_docstring(node)
                case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
                    doc = attribute_docstring(following)
                case _:
                    continue
            found[name] = node, doc or (found[name][1] if name in found else "")
    return found


def attribute_docstring(node: ast.stmt | None) -> str | None:
    match node:
        case ast.Expr(value=ast.Constant(value=str(text))):
            return inspect.cleandoc(text)
    return None


def spelled(value: Any) -> str:
    """A default as it would be typed. A press shows only the arguments that differ from its own defaults."""
    if isinstance(value, kv.BasePress):
        given = [field for field in dataclasses.fields(value) if field.init]
        changed = [f"{f.name}={spelled(now)}" for f in given if (now := getattr(value, f.name)) != default_of(f)]
        return f"{type(value).__name__}({', '.join(changed)})"
    return "..." if value is ... or callable(value) else repr(value).replace("'", '"')


def default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def parameter(name: str, annotation: ast.expr | None, default: Any = dataclasses.MISSING) -> str:
    text = name if annotation is None else f"{name}: {ast.unparse(annotation)}"
    if default is dataclasses.MISSING or default is inspect.Parameter.empty:
        return text
    return f"{text}{'=' if annotation is None else ' = '}{spelled(default)}"


def function_parameters(function: Any) -> list[str]:
    annotations = {one.arg: one.annotation for one in ast.walk(definition(function).args) if isinstance(one, ast.arg)}
    texts: list[str] = []
    for name, one in inspect.signature(function).parameters.items():
        if one.kind is one.KEYWORD_ONLY and not any(text.startswith("*") for text in texts):
            texts.append("*")
        if name not in ("self", "cls"):
            stars = "*" if one.kind is one.VAR_POSITIONAL else "**" if one.kind is one.VAR_KEYWORD else ""
            texts.append(parameter(stars + name, annotations[name], one.default))
    return texts


def class_parameters(cls: Any) -> list[str]:
    defined = members(cls)
    if "__init__" in defined:
        return function_parameters(cls.__init__)
    fields = [field for field in dataclasses.fields(cls) if field.init]
    if cls is kv.Variant:  # the pipeline fills in the others
        fields = [field for field in fields if field.name in shown_members(cls)]
    return [parameter(f.name, getattr(defined[f.name][0], "annotation", None), default_of(f)) for f in fields]


def returns(function: Any) -> str:
    annotation = definition(function).returns
    return "" if annotation is None else f" -> {ast.unparse(annotation)}"


def signature(name: str, parameters: list[str], end: str = "") -> str:
    line = f"{name}({', '.join(parameters)}){end}"
    if len(line) > WIDTH:
        line = "\n".join([f"{name}(", *(f"    {one}," for one in parameters), f"){end}"])
    return f"```text\n{line}\n```"


def prose(doc: str | None) -> str:
    """A docstring, with the pages and papers that it names as links."""
    text = re.sub(r"\bdocs/([\w-]+\.md)(#[\w-]+)?", r"[\1](\1\2)", doc or "")
    return re.sub(r"\barXiv (\d{4}\.\d{5})", r"[arXiv \1](https://arxiv.org/abs/\1)", text)


def member_item(cls: type, name: str) -> str:
    if name not in (defined := members(cls)):
        raise LookupError(f"{cls.__name__} has no member {name}: update MEMBERS in {Path(__file__).name}")
    node, doc = defined[name]
    if not isinstance(node, ast.FunctionDef):
        head = parameter(name, getattr(node, "annotation", None))
    elif inspect.isroutine(value := getattr(cls, name)) and not isinstance(value, functools.cached_property):
        head = f"{name}({', '.join(function_parameters(value))}){returns(value)}"
        if isinstance(inspect.getattr_static(cls, name), staticmethod | classmethod):
            head = f"{cls.__name__}.{head}"
    else:
        head = parameter(name, node.returns)
    return f"- `{head}`" + (f"<br>\n{textwrap.indent(prose(doc), '  ')}" if doc else "")


def shown_members(cls: type) -> list[str]:
    defined = members(cls)
    if cls.__name__ in MEMBERS:
        return MEMBERS[cls.__name__].split()
    if issubclass(cls, kv.Codec | kv.Selector):
        return []
    if issubclass(cls, kv.BasePress):
        arguments = [field.name for field in dataclasses.fields(cls) if field.init]
        documented = [name for name in arguments if defined[name][1]]
        return documented + [name for name in PRESS_MEMBERS if name in defined and name not in arguments]
    return [name for name in defined if not name.startswith("_")]


def entry(path: str, thing: Any, note: str = "") -> Iterator[str]:
    """The paragraphs on one class or function. `path` is how a user imports it."""
    name = path.rpartition(".")[2]
    yield f"### `{path}`"
    if name in CONSTANTS:
        yield CONSTANTS[name]
        return
    doc = prose(ast.get_docstring(definition(thing)))
    if not isinstance(thing, type):
        yield signature(name, function_parameters(thing), returns(thing))
        yield doc
        return
    if issubclass(thing, kv.BasePress | kv.Codec | kv.Selector) or name in (
        "Variant",
        "KVzapConfig",
        "KVzapModel",
    ):  # users construct these
        yield signature(name, class_parameters(thing))
    yield from (doc, note, NOTES.get(name, ""))
    if issubclass(thing, kv.ScorerPress) and thing is not kv.ScorerPress:
        yield "It is a [`ScorerPress`](#kvpress_likescorerpress)."
    yield "\n".join(member_item(thing, member) for member in shown_members(thing))
    for handed, where in HANDED.get(name, {}).items():
        yield from entry(handed, find_class(handed), where)


def module_entries(name: str) -> dict[str, Any]:
    module = importlib.import_module(f"{kv.__name__}.{name}")
    own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    names = getattr(module, "__all__", [key for key in own if not key.startswith("_")])
    return {f"{module.__name__}.{key}": getattr(module, key) for key in names}


def sections() -> dict[str, dict[str, Any]]:
    """For each section's title, its objects by import path. Every exported name is in one of them."""
    left = sorted(kv.__all__, key=str.lower)

    def exported(*names: str) -> dict[str, Any]:
        for name in names:
            left.remove(name)
        return {f"{kv.__name__}.{name}": getattr(kv, name) for name in names}

    return {
        "The pipeline": exported("KVPressTextGenerationPipeline", "CompressedContext", "Chat", "Variant"),
        "Writing a press": {
            **exported("BasePress", "ScorerPress"),
            "kvpress_like.press.WrapperPress": WrapperPress,
            **exported("Needs", "Layer"),
            "kvpress_like.prefill.Prefill": Prefill,
        },
        "Codecs and selectors": exported(
            "Codec", "Selector", "Head", *(name for name in left if re.search(".(Codec|Selector)$", name))
        ),
        "Presses": exported("make_press", *(name for name in left if name.endswith("Press"))),
        "Other exports": exported(*left),
        **{name.capitalize(): module_entries(name) for name in MODULES},
    }


def render() -> str:
    found = sections()
    contents = " · ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in found)
    paragraphs = [INTRODUCTION.rstrip(), contents]
    for title, things in found.items():
        paragraphs.append(f"## {title}")
        if title.lower() in MODULES:
            paragraphs.append(prose(inspect.getdoc(sys.modules[f"{kv.__name__}.{title.lower()}"])))
        for path, thing in things.items():
            paragraphs.extend(entry(path, thing))
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
