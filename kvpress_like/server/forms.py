"""From a request's tools, schema and thinking to the form of its replies."""

from typing import Any

from ..engine.engine import Engine
from ..inputs.tool_calls import BARE_JSON, call_formats
from .errors import logger, refused
from .fields import Generation
from .pieces import ReplyForm
from .tools import call_grammar
from .variables import template_variables


class Forms:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.formats = engine, call_formats(engine.tokenizer)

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
        notes += template_variables(prompts, request)[1]
        if request.sets_reasoning and request.thinking and not prompts.thinks:
            notes.append("this model does not think, so there is no reasoning")
        schema, formats, decoding = request.json_schema(), self.formats or (BARE_JSON,), request.decoding()
        if required or schema is not None:
            formats, functions = formats[:1] if formats[0].written else (BARE_JSON,), [one.function for one in offered]
            decoding["grammar"] = grammars.compile(
                "" if required or schema is None else grammars.json(schema),
                call_grammar(grammars, formats[0], functions, several) if offered else "",
                request.thinking,
            )
        elif offered and not self.formats:
            notes.append("this model's way of calling tools is not known, so its calls may come as content")
        if request.wants_logprobs:
            grammars.vocabulary  # noqa: B018  # it spells the tokens, and some tokenizers have none
        for note in notes:
            logger.warning(f"For a request, {note}")
        tools = [tool.for_template() for tool in offered]
        split, formats = request.is_chat and prompts.template.exists, formats if offered else ()
        form = ReplyForm(split, tools, formats, request.n_calls, several, request.wants_logprobs, "", notes)
        return form, decoding
