"""The few messages of a long chat that decide what its template writes next."""

from contextlib import suppress
from os.path import commonprefix
from typing import Any

from .excerpt import Messages
from .history import SYSTEM, adapted, normalized
from .template import Template

RECENT = 2  # exchanges, each a user's turn and all that follows it


def window(messages: Messages, template: Template, thinking: bool) -> Messages:
    """The chat without the exchanges between its first and its latest, if the template takes no notice of those.

    Otherwise it is the whole chat: for a template that numbers the turns, say, or that a word in any turn switches.
    """
    starts = [at for at, one in enumerate(messages) if one["role"] == "user"]
    if len(starts) <= 1 + RECENT:
        return messages
    between = messages[starts[1] : starts[-RECENT]]
    contents = [one["content"] for one in between]
    if {one["role"] for one in between} & {*SYSTEM} or {*map(type, contents)} != {str}:
        return messages
    asked = "".join(messages[at]["content"] for at in starts[1:-RECENT]) if template.sought else ""
    # The check costs as much as a whole chat, so it is made for twice the length, and again when that is reached.
    shape = messages[0]["role"] in SYSTEM, any("tool_calls" in one for one in between), 2 << len(starts).bit_length()
    if (shape, thinking) not in template.needs:
        template.needs[shape, thinking] = not _repeats(template, thinking, *shape)
    if template.needs[shape, thinking] or any(word in asked for word in template.sought):
        return messages
    return [*messages[: starts[1]], *messages[starts[-RECENT] :]]


def _repeats(template: Template, thinking: bool, system: bool, calls: bool, count: int) -> bool:
    """Whether so many equal exchanges are written as a window of them is, with one stretch of text repeated."""
    call: dict[str, Any] = {
        "role": "assistant",
        "tool_calls": [{"id": "abcdefghi", "name": "a", "arguments": {"a": 1}}],
    }
    round_ = [call, {"role": "tool", "content": "c"}] * calls
    exchange = [*normalized([{"role": "user", "content": "a"}, *round_, {"role": "assistant", "content": "b"}])]
    opening, least = [{"role": "system", "content": "d"}] * system, 1 + RECENT
    with suppress(ValueError):
        chats = (adapted(opening + exchange * n, template) for n in (least, least + 1, count))
        short, longer, whole = ("\0".join(template.around(chat, "", thinking)) for chat in chats)
        at = len(commonprefix([short, longer]))  # noqa: RUF071
        return whole == short[:at] + longer[at : at + len(longer) - len(short)] * (count - least) + short[at:]
    return False
