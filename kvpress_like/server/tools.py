"""The grammar that makes a model call a tool."""

from collections.abc import Sequence

from ..engine.grammar import Grammars
from ..inputs.tool_calls import CallFormat
from .errors import refused
from .messages import Function


def call_grammar(grammars: Grammars, kind: CallFormat, functions: Sequence[Function], several: bool) -> str:
    assert kind.written is not None
    before, between, after = kind.written
    calls = []
    for function in functions:
        schema = function.arguments_schema
        schema = {"additionalProperties": False} | schema if schema.get("properties") == {} else schema
        try:
            arguments = grammars.json(schema, exact=bool(function.strict))
        except ValueError as error:
            raise refused("tools", f"has {function.name!r}, for which {error}") from None
        calls.append(f"{grammars.literal(before + function.name + between)} {arguments} {grammars.literal(after)}")
    call = f"({' | '.join(calls)})"
    if several and kind.separator is not None:
        return f"{call} ({grammars.literal(kind.separator)} {call})*"
    return call
