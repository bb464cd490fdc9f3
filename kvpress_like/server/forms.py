"""From a request's tools, schema and thinking to the form of its replies."""

from typing import Any

from ..engine import Engine
from .errors import logger, refused
from .fields import Generation
from .pieces import ReplyForm
from .tools import BARE_JSON, call_format


class Forms:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.call_format = engine, call_format(engine.tokenizer)

    def of(self, request: Generation) -> tuple[ReplyForm, dict[str, Any]]:
        """What the replies hold, and the options that all the answers share."""
        prompts, grammars, notes = self.engine.prompts, self.engine.grammars, list(request.ignored())
        offered, required, several = request.offered_tools()
        if offered and (request.context or not prompts.template.takes_tools):
            where = "a named context" if prompts.template.takes_tools else "the model's chat template"
            if required:
                raise refused("tool_choice", f"requires a call, but {where} has no place for tools")
            offered = []
            notes.append(f"{where} has no place for tools, so the model answers without them")
        if request.sets_reasoning and request.thinking and not prompts.thinks:
            notes.append("this model does not think, so there is no reasoning")
        schema, calls, decoding = request.json_schema(), self.call_format or BARE_JSON, request.decoding()
        if required or schema is not None:
            calls = calls if calls.written else BARE_JSON
            decoding["grammar"] = grammars.compile(
                "" if required or schema is None else grammars.json(schema),
                calls.grammar(grammars, [tool.function for tool in offered], several) if offered else "",
            )
        elif offered and self.call_format is None:
            notes.append("this model's way of calling tools is not known, so its calls may come as content")
        if request.wants_logprobs:
            grammars.vocabulary  # noqa: B018  # it spells the tokens, and some tokenizers have none
        for note in notes:
            logger.warning(f"For a request, {note}")
        tools = [tool.for_template() for tool in offered]
        field = calls.field if offered else None
        return ReplyForm(request.sets_reasoning, tools, field, several, request.wants_logprobs, "", notes), decoding
