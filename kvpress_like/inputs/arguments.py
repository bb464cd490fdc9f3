"""The values in a call of a tool: reading the notations that models write, and giving each its schema's type."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from .schemas import resolved

CONSTANTS = {"True": "true", "False": "false", "None": "null"}
# Some templates do not escape quotes, so a string ends only at a quote that punctuation follows.
_PYTHON = re.compile(
    r"""(?P<quote>["'])(?P<string>(?:\\.|[^\\])*?)(?:(?P<end>(?P=quote))(?=\s*(?:[,:)\]}]|\Z))|\\?\Z)"""
    r"|(?P<word>[\w$][\w$.-]*+)(?:\s*(?P<sign>[(=]))?|\)|,(?=\s*[)\]}])",
    re.DOTALL,
)
_QUOTE, _ENDS = r'<\|"\|>', r"\s*[,:\]}]"
_QUOTED = rf"[:,\[]{_QUOTE}(?!{_ENDS}).*?(?:{_QUOTE}|\Z)"  # a string of a call that is quoted inside a string
_GEMMA = re.compile(
    rf"{_QUOTE}(?P<string>(?>{_QUOTED}|.)*?)(?:(?P<end>{_QUOTE})(?={_ENDS})|\Z)"
    r'|"(?:\\.|[^"\\])*"'
    r'|(?<=[{,])\s*+(?P<key>[^"<{}\[\],:]+):|True|False|None',
    re.DOTALL,
)
_ESCAPE = re.compile(r'\\(x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|u[0-9a-fA-F]{4}|.)|"', re.DOTALL)
_KINDS = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}


class Untyped(str):
    """A value in a format that has no quotes, so that only the schema can tell 3 from "3"."""

    __slots__ = ()


class _Decimal(float):
    """It keeps its digits, in case the schema wants a string: version 1.10 is not 1.1."""

    def __init__(self, text: str) -> None:
        self.text = text
        if not math.isfinite(self):
            raise ValueError(f"JSON has no {text}")


def from_json(text: str) -> Any:
    return json.loads(text, strict=False, parse_float=_Decimal, parse_constant=_Decimal)


def from_python(text: str) -> Any:
    """Literals of Python or JSON, or a mixture. `f(a=1)` gives `{"name": "f", "arguments": {"a": 1}}`."""

    def as_json(part: re.Match[str]) -> str:
        if part["quote"]:
            return f'"{_ESCAPE.sub(_json_escape, _string(part))}"'
        if part["sign"]:
            return f'"{part["word"]}":' if part["sign"] == "=" else f'{{"name": "{part["word"]}", "arguments": {{'
        return {**CONSTANTS, ")": "}}", ",": ""}.get(part[0], part[0])

    return from_json(_PYTHON.sub(as_json, text))


def from_gemma(text: str) -> Any:
    """JSON whose keys are bare, and whose strings stand unescaped between two tokens."""

    def as_json(part: re.Match[str]) -> str:
        if part["string"] is not None:
            return json.dumps(_string(part))
        return f"{json.dumps(part['key'].strip())}:" if part["key"] else CONSTANTS.get(part[0], part[0])

    return from_json(_GEMMA.sub(as_json, text))


def _string(part: re.Match[str]) -> str:
    if not part["end"]:
        raise ValueError("a string has no end")
    return part["string"]


def _json_escape(escape: re.Match[str]) -> str:
    code = escape[1] or '"'
    if len(code) > 1:
        return json.dumps(chr(int(code[1:], 16)))[1:-1]
    return f"\\{code}" if code in '"\\/bfnrt' else "'" if code == "'" else f"\\\\{code}"


class Parameters:
    """The schema of a tool's arguments, which `check_schema` has passed."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.root = schema
        self._known: dict[int, list[str]] = {}

    def typed(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A value that cannot be given its type stays as it is."""
        return self._typed(dict(arguments), [self.root])

    def _typed(self, value: Any, schemas: Sequence[Any]) -> Any:
        value = _converted(value, [kind for schema in schemas for kind in self._types(schema)])
        if isinstance(value, dict):
            forms = self._forms(schemas)
            return {key: self._typed(item, _of_property(forms, key)) for key, item in value.items()}
        if isinstance(value, list):
            forms = self._forms(schemas)
            return [self._typed(item, [_of_item(form, i) for form in forms]) for i, item in enumerate(value)]
        return float(value) if isinstance(value, float) else str(value) if isinstance(value, str) else value

    def _forms(self, schemas: Sequence[Any]) -> list[Mapping[str, Any]]:
        """These schemas, and all that they name or combine."""
        found, waiting = dict[int, Mapping[str, Any]](), list(schemas)
        for schema in waiting:
            if isinstance(schema, Mapping) and id(schema) not in found:
                found[id(schema)] = schema
                waiting.append(resolved(schema.get("$ref"), self.root))
                waiting += [part for name in ("allOf", "anyOf", "oneOf") for part in _listed(schema.get(name))]
        return list(found.values())

    def _types(self, schema: Any) -> list[str]:
        """The types that it allows, in its own order; none if it does not say."""
        if not isinstance(schema, Mapping):
            return []
        if id(schema) not in self._known:
            self._known[id(schema)] = []  # for a `$ref` that leads back here
            declared = schema.get("type")  # Ollama's client writes a union as "string, integer"
            demands = [
                [kind.strip() for kind in declared.split(",")] if isinstance(declared, str) else _listed(declared),
                [_kind(one) for one in ([schema["const"]] if "const" in schema else _listed(schema.get("enum")))],
                self._types(resolved(schema.get("$ref"), self.root)),
                *map(self._types, _listed(schema.get("allOf"))),
                [kind for name in ("anyOf", "oneOf") for one in _listed(schema.get(name)) for kind in self._types(one)],
            ]
            demands = [list(dict.fromkeys(map(str, demand))) for demand in demands if demand]
            kinds = [kind for demand in demands for kind in demand if all(_fits(kind, other) for other in demands)]
            self._known[id(schema)] = list(dict.fromkeys(kinds + ["null"] * (schema.get("nullable") is True)))
        return self._known[id(schema)]


def _converted(value: Any, kinds: Sequence[str]) -> Any:
    if not isinstance(value, Untyped) and (not kinds or _fits(_kind(value), kinds)):
        return value
    if not isinstance(value, str):
        if isinstance(value, float) and value.is_integer() and "integer" in kinds:
            return int(value)
        if isinstance(value, int | float) and "string" in kinds:
            return getattr(value, "text", json.dumps(value))
        return value
    # A type that the schema lists after "string" is left to values that could be nothing else.
    if "string" in kinds:
        kinds = [*kinds[: kinds.index("string")], *({"null", "object", "array"} & {*kinds})]
    elif not kinds:
        kinds = ["object", "array"]
    if "boolean" in kinds and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    for read in (from_json, from_python, int) if kinds else ():
        with suppress(ValueError, RecursionError):
            found = read(value.strip())
            found = found if isinstance(found, str) else _converted(found, kinds)
            if _fits(_kind(found), kinds):
                return found
    return value


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), "number")


def _fits(kind: str, kinds: Sequence[str]) -> bool:
    return kind in kinds or (kind == "integer" and "number" in kinds)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _of_property(forms: Sequence[Mapping[str, Any]], key: str) -> list[Any]:
    listed = [names[key] for form in forms if isinstance(names := form.get("properties"), Mapping) and key in names]
    return listed or [form.get("additionalProperties") for form in forms]


def _of_item(form: Mapping[str, Any], index: int) -> Any:
    first = _listed(form.get("prefixItems", form.get("items")))
    return first[index] if index < len(first) else form.get("items")
