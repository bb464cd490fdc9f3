"""Prompt lookup: guess that the answer goes on as the latest earlier occurrence of its last tokens did."""

LONGEST_MATCH = 4


def draft(context: str, own: str, limit: int) -> list[int]:
    """Up to `limit` ids. The context, and the question with the answer so far, hold one character a token."""
    for size in range(min(LONGEST_MATCH, len(own)), 0, -1):
        # One matching token is weak evidence, and each drafted token makes the call dearer.
        count = limit if size > 1 else min(limit, 2)
        if (at := own.rfind(own[-size:], 0, len(own) - 1)) >= 0:
            cycle = own[at + size : at + size + count]  # it ends with the match again, so it may well repeat
            return [ord(cycle[i % len(cycle)]) for i in range(count)]
        if (at := context.rfind(own[-size:])) >= 0:
            return list(map(ord, (context[at + size : at + size + count] + own[:count])[:count]))
    return []
