"""The token with which a chat template ends an assistant's turn. A config may name only the end of a document."""

from contextlib import suppress

from .reasoning import ANALYSIS, MESSAGE_END, REASONING
from .template import Template
from .tokens import added_tokens

ASKED, SAID = "Xasked3f9d", "Xsaid3f9d"


def turn_ends(template: Template) -> set[int]:
    """The added token that directly follows a last reply, unless it is also the one that opens it."""
    tokens = added_tokens(template.tokenizer)
    with suppress(ValueError):
        if template.exists and tokens:
            chat = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": SAID}]
            before, _, after = template.render(chat, False).partition(SAID)
            found = [i for i, token in tokens.items() if after.lstrip().startswith(token.content)]
            if before.endswith(REASONING[ANALYSIS]):  # for gpt-oss, the end of a message also ends the reasoning
                found = [i for i in found if not MESSAGE_END.startswith(tokens[i].content)]
            if found:
                end = max(found, key=lambda i: len(tokens[i].content))
                # One that opens the reply may also stand inside it, between its parts.
                return set() if before.rstrip().endswith(tokens[end].content) else {end}
    return set()
