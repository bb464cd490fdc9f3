"""The tools that a model is offered, and which of them it may or must call."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..support.checks import check_type
from .errors import OptionError
from .schemas import check_schema

NAMES = frozenset({"tools", "tool_choice", "parallel_tool_calls"})
MODES = ("none", "auto", "required")
Function = Mapping[str, Any]
"""`name`, `description`, `parameters`, and `strict` if the whole schema must be enforced."""


@dataclass(frozen=True)
class Tools:
    functions: Mapping[str, Function] = field(default_factory=dict)
    """By name."""
    shown: Sequence[str] = ()
    """Those that the prompt tells of."""
    allowed: Sequence[str] = ()
    required: bool = False
    several: bool = True
    """Whether a reply may make more than one call."""

    @classmethod
    def parse(cls, given: Mapping[str, Any], notes: Mapping[str, Any] | None = None) -> "Tools":
        """From options in OpenAI's forms. With no `tools`, they are those in the `notes` of a context."""
        tools = (notes or {}).get("tools", ()) if given.get("tools") is None else given["tools"]
        check_type(
            "tools",
            tools,
            tuple if isinstance(tools, tuple) else list,
            "a list of functions, or of dicts in OpenAI's form",
        )
        functions = {one["name"]: one for one in map(_function, tools)}
        mode, names, named = _choice(given.get("tool_choice") or "auto")
        if unknown := [name for name in names if name not in functions]:
            raise OptionError("tool_choice", f"names {unknown[0]!r:.140}, which is not among the tools")
        if mode == "required" and not functions:
            raise OptionError("tool_choice", "requires a call, but there are no tools")
        parallel = True if given.get("parallel_tool_calls") is None else given["parallel_tool_calls"]
        check_type("parallel_tool_calls", parallel, bool, "True or False")
        allowed = [] if mode == "none" else names or [*functions]
        # Naming a function leaves the prompt as it is, so that its context serves the turns before and after.
        return cls(functions, [*functions] if named else allowed, allowed, mode == "required", parallel and not named)

    @property
    def notes(self) -> dict[str, Any]:
        """What a context remembers of them: see `ContextPrompt`."""
        tools = {"tools": list(self.functions.values())} if self.functions else {}
        return tools | ({} if [*self.shown] == [*self.functions] else {"shown": self.shown})


def for_template(notes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The tools that a context's prompt tells of, as chat templates take them."""
    functions = {one["name"]: {k: v for k, v in one.items() if k != "strict"} for one in notes.get("tools", ())}
    return [{"type": "function", "function": functions[name]} for name in notes.get("shown", functions)]


def _function(tool: Any) -> Function:
    if callable(tool):
        from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

        try:
            tool = get_json_schema(tool)
        except (DocstringParsingException, TypeHintParsingException) as error:
            raise OptionError("tools", f"has a function without type hints or a full docstring: {error}") from None
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if function is None or not isinstance(name, str) or not re.fullmatch(r"[\w.:/-]{1,128}", name):
        form = '{"type": "function", "function": {"name": ...}}, with a name of letters, digits and _.:/-'
        raise OptionError("tools", f"has {tool!r:.60}, which is neither a function nor of the form {form}")
    parameters, description = function.get("parameters") or {"properties": {}}, function.get("description") or ""
    check_type(f"the parameters of {name}", parameters, Mapping, "a JSON schema")
    check_type(f"the description of {name}", description, str, "a string")
    check_schema(parameters)
    own = {"name": name, "description": description, "parameters": {"type": "object", **parameters}}
    return json.loads(json.dumps(own | ({"strict": True} if function.get("strict") else {})))  # as a file will hold it


def _choice(choice: Any) -> tuple[str, list[str], bool]:
    """The mode, the names that it is limited to, and whether it names one function."""
    match choice:
        case str() if choice in MODES:
            return choice, [], False
        case {"type": "function", "function": {"name": str(name)}}:
            return "required", [name], True
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode} as allowed} if mode in MODES:
            return mode, [_function(one)["name"] for one in allowed.get("tools") or ()], False
    form = '{"type": "function", "function": {"name": ...}}'
    raise OptionError("tool_choice", f"must be none, auto, required, {form} or allowed_tools, not {choice!r:.60}")
