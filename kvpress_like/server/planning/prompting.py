"""A request's prompt as a turn of a conversation, with what the protocols and the server's flags add to it."""

from dataclasses import replace
from itertools import takewhile

from ...compress.contexts import n_shared
from ...frontend.conversation import Conversation, Turn
from ...inputs.content import as_parts
from ...inputs.prompts import Messages
from ...inputs.reasoning import ANALYSIS, REASONING
from ...kv.context import CompressedContext
from ..errors import refused
from ..protocols.fields import Chat, Generation
from ..protocols.messages import chat_message
from ..settings import Settings

VERBOSITY = {"low": "Answer briefly.", "high": "Answer in full detail."}


def completion_turn(
    conversation: Conversation,
    settings: Settings,
    request: Generation,
    prompt: str | list[int],
    named: CompressedContext | None,
) -> Turn:
    prompts, tokenizer = conversation.prompts, conversation.engine.tokenizer
    if request.thinking or request.chat_template_kwargs:
        names = ("chat_template_kwargs", "think", "reasoning_effort", "enable_thinking")
        name = next(name for name in names if getattr(request, name))
        raise refused(request.spelled(name), "is an option of the chat template, which is not used here")
    bos = [tokenizer.bos_token_id] if tokenizer.encode("")[:1] == [tokenizer.bos_token_id] else []
    if isinstance(prompt, str):
        conversation.check_size(prompt)
        allowed = (
            settings.allow_special_tokens if request.allow_special_tokens is None else request.allow_special_tokens
        )
        ids = prompts.encode(prompts.escape(prompt, allowed), first=named is None)
        prompt = ids if ids[:1] == bos or named else bos + ids
    if not prompt:
        raise refused("prompt", "is empty")
    size = conversation.engine.runner.config.vocab_size
    if min(prompt) < 0 or max(prompt) >= size:
        raise refused("prompt", f"holds an id outside the vocabulary of {size} tokens")
    return conversation.completion(named, prompt, len(bos))


def chat_turn(
    conversation: Conversation, settings: Settings, request: Generation, chat: Chat, named: CompressedContext | None
) -> Turn:
    prompts, messages = conversation.prompts, _with_verbosity(chat)
    turn = conversation.turn(named, _after_named(conversation, request, messages, named) if named else messages)
    if request.sets_reasoning and not request.thinking:
        opened = prompts.answer_start(turn.question).reasoning
        if opened not in ("", ANALYSIS):  # the template has no switch, so the reasoning is ended for it
            end = prompts.encode(REASONING[opened] + "\n\n")
            turn = replace(turn, ids=[*turn.ids, *end], merged=turn.merged and [*turn.merged, *end])
    if settings.system_only and not named and turn.written and not conversation.engine.runner.after_images(turn.ids):
        system = list(takewhile(lambda one: one["role"] == "system", turn.written.messages))
        if system:
            count = n_shared(turn.ids, prompts.context(system, request.thinking, conversation.allowed).token_ids)
            turn = replace(turn, n_context=count, n_history=count, asked=())
    return turn


def _with_verbosity(chat: Chat) -> Messages:
    """An open model has no setting for it, so the system message asks."""
    if chat.verbosity not in VERBOSITY:
        return chat.messages
    first, *rest = chat.messages
    asking = chat_message("system", [VERBOSITY[chat.verbosity]])
    if first["role"] != "system":
        return [asking, *chat.messages]
    return [{**first, "content": [*first["content"], *asking["content"]]}, *rest]


def _after_named(
    conversation: Conversation, request: Generation, messages: Messages, named: CompressedContext
) -> Messages:
    """Nothing can be put before a named context, so the system's text begins the first question."""
    prompts, plain = conversation.prompts, conversation.engine.prompts.offering(named.template)
    if request.thinking != named.enable_thinking and prompts.frame(True)[0] != prompts.frame(False)[0]:
        raise refused("context", "was made with the other setting of thinking, which this model writes before it")
    if request.chat_template_kwargs and prompts.frame()[0] != plain.frame()[0]:
        raise refused("chat_template_kwargs", "change the start of the prompt, which the named context has fixed")
    system = prompts.checked(list(takewhile(lambda one: one["role"] == "system", messages)))
    first, *rest = messages[len(system) :] or [{"role": ""}]
    if first["role"] != "user":
        raise refused(request.spelled("messages"), "must begin with a user turn, which follows the named context")
    parts = [part for one in system for part in (*as_parts(one["content"]), *as_parts(""))]
    return [{**first, "content": [*parts, *first["content"]]}, *rest]
