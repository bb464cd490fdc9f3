"""From the messages that clients send to a history that the chat template writes whole."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from ..support.checks import check_type
from .content import as_parts, images_of, text_of
from .excerpt import Messages
from .template import Template

ROLES = ("system", "developer", "user", "assistant", "tool")
SYSTEM = ("system", "developer")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # templates and clients name it in each way
FIELDS = ("role", "content", "name", "tool_name", "tool_calls", "tool_call_id", *REASONING_FIELDS)
NOTES = (
    *("annotations", "parsed", "index", "id", "status", "timestamp", "cache_control", "reasoning_details"),
    *("provider_specific_fields", "thinking_blocks"),
)
"""What SDKs add to a message, and no model reads."""
_MARK = f"x{secrets.token_hex(12)}x"


def call_id(number: int, name: str, arguments: Any) -> str:
    """For the call with this number in its chat. It is the same at each turn, so a stored prefix is still found."""
    return _nine(json.dumps([number, name, arguments], sort_keys=True))


def count_calls(messages: Messages) -> int:
    return sum(len(one.get("tool_calls", ())) for one in messages)


def normalized(messages: Messages) -> Messages:
    """With the fields that templates read under all their names, and an id on each call and each result."""
    result, n_calls = [], 0
    waiting: list[tuple[dict[str, Any], bool]] = []  # the calls without a result yet, and whether each came with an id
    for i, given in enumerate(messages):
        if given["role"] not in ROLES:
            raise ValueError(f"message {i} has the role {given['role']!r}; the roles are {', '.join(ROLES)}")
        if given.keys() <= {"role", "content"} and given.get("content") is not None and given["role"] != "tool":
            result.append(given)
            continue
        filled = {key: value for key, value in given.items() if value and key not in NOTES}
        if unknown := sorted(filled.keys() - {*FIELDS}):
            raise ValueError(f"message {i} has {unknown[0]!r}; the fields of a message are {', '.join(FIELDS)}")
        silent = given.get("content") is None and given["role"] == "assistant"
        message = {"role": given["role"], "content": "" if silent else given.get("content")}
        if given["role"] == "tool" and not _is_content(message["content"]):  # what a function has returned
            message["content"] = json.dumps(message["content"], ensure_ascii=False)
        name, reasoning = filled.get("name", filled.get("tool_name")), _reasoning(filled)
        message |= ({"name": name} if name else {}) | (dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else {})
        if "tool_calls" in filled:
            check_type(f"tool_calls of message {i}", filled["tool_calls"], list, "a list")
            message["tool_calls"] = [_call(call, n_calls + k, i) for k, call in enumerate(filled["tool_calls"])]
            waiting = [(a, bool(b.get("id"))) for a, b in zip(message["tool_calls"], filled["tool_calls"], strict=True)]
            n_calls += len(waiting)
        if given["role"] == "tool" and (answered := _answered(waiting, filled.get("tool_call_id"), name)):
            message["tool_call_id"] = answered
        result.append(message)
    return result


def _is_content(value: Any) -> bool:
    parts = isinstance(value, list | tuple) and all(isinstance(one, Mapping) and "type" in one for one in value)
    return parts or isinstance(value, str)


def _call(call: Any, number: int, where: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(
            f'a call in message {where} is not of the form {{"function": {{"name": ..., "arguments": ...}}}}'
        )
    name, arguments = function["name"], function.get("arguments", function.get("args")) or {}
    if isinstance(arguments, str):  # as OpenAI has them; one that a model has spoilt stays a string
        with suppress(ValueError):
            arguments = json.loads(arguments) or {}
    known = call.get("id") or call_id(number, name, arguments)
    return {"id": known, "type": "function", "function": {"name": name, "arguments": arguments}}


def _answered(waiting: list[tuple[dict[str, Any], bool]], given: str | None, name: str | None) -> str | None:
    """The id of the call that a result answers: the one that it names, or else the first of its tool, or the first."""
    fitting = [i for i, (call, had_id) in enumerate(waiting) if not (given and had_id) or call["id"] == given]
    if not fitting:
        return given
    best = min(fitting, key=lambda i: (waiting[i][0]["id"] != given, waiting[i][0]["function"]["name"] != name))
    return waiting.pop(best)[0]["id"]


def adapted(messages: Messages, template: Template) -> Messages:
    """Changed only if the template refuses them or leaves some out, and only in ways that it is found to need."""
    changed = messages
    for change, sample in CHANGES:
        if (candidate := change(changed)) != changed:
            if change not in template.needs:
                template.needs[change] = not _writes(template, sample) and _writes(template, change(sample))
            changed = candidate if template.needs[change] else changed
    return messages if changed is messages or _writes(template, messages) else changed


def _writes(template: Template, messages: Messages) -> bool:
    """Whether it takes these messages, and writes each system message and each call."""
    marks: list[str] = []

    def mark() -> str:
        marks.append(f"{_MARK}{len(marks)}x")
        return marks[-1]

    def marked(message: Mapping[str, Any]) -> Mapping[str, Any]:
        if message["role"] in SYSTEM:
            return {**message, "content": mark()}
        calls = [{**one, "function": {**one["function"], "name": mark()}} for one in message.get("tool_calls", ())]
        return {**message, "content": text_of(message["content"])} | ({"tool_calls": calls} if calls else {})

    with suppress(ValueError):
        written = re.findall(rf"{_MARK}\d+x", template.render(list(map(marked, messages)), False))
        return {*written} >= {*marks}
    return False


def _nine(text: str) -> str:
    """Mistral's templates refuse an id that is not nine letters or digits."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _reasoning(message: Mapping[str, Any]) -> str:
    return next(filter(None, map(message.get, REASONING_FIELDS)), "")


def _joined(messages: Messages) -> Mapping[str, Any]:
    """As one message, with the first one's fields."""
    contents = [message["content"] for message in messages]
    if any(map(images_of, contents)):
        return {**messages[0], "content": [part for content in contents for part in as_parts(content)]}
    return {**messages[0], "content": "\n\n".join(filter(None, map(text_of, contents)))}


def _short_ids(messages: Messages) -> Messages:
    def short(one: Mapping[str, Any], key: str) -> dict[str, Any]:
        fits = key not in one or re.fullmatch("[A-Za-z0-9]{9}", str(one[key]))
        return {**one} if fits else {**one, key: _nine(str(one[key]))}

    return [
        short(one, "tool_call_id") | {key: [short(call, "id") for call in one[key]] for key in {"tool_calls"} & {*one}}
        for one in messages
    ]


def _calls_without_text(messages: Messages, always: bool = True) -> Messages:
    """The text beside a call joins its reasoning."""

    def moved(one: Mapping[str, Any]) -> Mapping[str, Any]:
        if not (one.get("tool_calls") and one["content"] and (always or _reasoning(one))):
            return one
        thought = "\n\n".join(filter(None, [_reasoning(one), text_of(one["content"])]))
        return {**one, "content": "", **dict.fromkeys(REASONING_FIELDS, thought)}

    return list(map(moved, messages))


def _calls_with_text_or_reasoning(messages: Messages) -> Messages:
    return _calls_without_text(messages, always=False)


def _calls_one_by_one(messages: Messages) -> Messages:
    """Each call is a message of its own, right before its result."""
    result: list[Mapping[str, Any]] = []
    held: dict[str, Mapping[str, Any]] = {}
    for one in messages:
        if one["role"] != "tool":
            result, held = [*result, *held.values()] if held else result, {}
        elif one.get("tool_call_id") in held:
            result.append(held.pop(one["tool_call_id"]))
        if len(calls := one.get("tool_calls", ())) > 1 and len({call["id"] for call in calls}) == len(calls):
            first, bare = {**one, "tool_calls": calls[:1]}, {"role": one["role"], "content": ""}
            held = {call["id"]: {**bare, "tool_calls": [call]} for call in calls} | {calls[0]["id"]: first}
        else:
            result.append(one)
    return [*result, *held.values()]


def _systems_first(messages: Messages) -> Messages:
    system, rest = ([one for one in messages if (one["role"] in SYSTEM) == wanted] for wanted in (True, False))
    return messages if [*system, *rest] == messages else [_joined(system), *rest]


def _one_system(messages: Messages) -> Messages:
    system = list(takewhile(lambda one: one["role"] in SYSTEM, messages))
    return [_joined(system), *messages[len(system) :]] if len(system) > 1 else messages


def _no_system(messages: Messages) -> Messages:
    """The system's text begins the first user's turn."""
    system, rest = ([one for one in messages if (one["role"] in SYSTEM) == wanted] for wanted in (True, False))
    if not system or not rest or rest[0]["role"] != "user":
        return messages
    return [{**rest[0], "content": _joined([*system, rest[0]])["content"]}, *rest[1:]]


def _alternating(messages: Messages) -> Messages:
    """Turns of one speaker in a row become one."""

    def speaker(one: Mapping[str, Any]) -> object:
        return one["role"] if one["role"] in ("user", "assistant") and not one.get("tool_calls") else object()

    runs = (list(run) for _, run in groupby(messages, speaker))
    return [_joined(run) if len(run) > 1 else run[0] for run in runs]


def _no_empty_replies(messages: Messages) -> Messages:
    """A token limit that ends the reasoning leaves one."""
    kept = [one for one in messages[:-1] if one["role"] != "assistant" or one["content"] or one.get("tool_calls")]
    return messages if len(kept) >= len(messages) - 1 else _alternating([*kept, messages[-1]])


def _chat(*roles: str) -> Messages:
    return [{"role": role, "content": "a"} for role in roles]


def _calling(*ids: str, **fields: str) -> Messages:
    calls = [{"id": one, "function": {"name": "a", "arguments": {"a": "a"}}} for one in ids]
    results = [{"role": "tool", "content": "a", "tool_call_id": one} for one in ids]
    return normalized([*_chat("user"), {"role": "assistant", "tool_calls": calls, **fields}, *results])


CHANGES: tuple[tuple[Callable[[Messages], Messages], Messages], ...] = (
    (_short_ids, _calling("call_1")),
    (_calls_without_text, _calling("abcdefghi", content="a")),
    (_calls_with_text_or_reasoning, _calling("abcdefghi", content="a", thinking="a")),
    (_calls_one_by_one, _calling("abcdefghi", "bcdefghij")),
    (_no_system, _chat("system", "user")),
    (_systems_first, _chat("user", "assistant", "system", "user")),
    (_one_system, _chat("system", "system", "user")),
    (_no_empty_replies, [*_chat("user"), {"role": "assistant", "content": ""}, *_chat("user")]),
    (_alternating, _chat("user", "user")),
)
"""Each with a history that shows whether a template needs it."""
