"""Ollama's routes: their prompts, and the forms of their responses and errors."""

import hashlib
import json
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import Field

from ...engine.engine import Engine
from ..errors import ApiError, refused
from .fields import Chat, ChatRequest, Generation, Prompt
from .messages import Annotatable, Images, chat_message
from .pieces import Delta, Piece

VERSION = "0.24.0"  # of the protocol, since clients choose their features by it
NEVER = "2200-01-01T00:00:00Z"


def error_body(error: ApiError) -> dict[str, Any]:
    return {"error": error.message}


def model_card(name: str, created: int, model: Any) -> dict[str, Any]:
    family = model.config.model_type
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "size": model.get_memory_footprint(),
        "digest": hashlib.sha256(name.encode()).hexdigest(),
        "details": {
            "format": "transformers",
            "family": family,
            "families": [family],
            "parameter_size": f"{model.num_parameters() / 1e6:.0f}M",
            "quantization_level": str(model.dtype).removeprefix("torch."),
        },
    }


def loaded_card(card: dict[str, Any], engine: Engine, positions: int) -> dict[str, Any]:
    on_accelerator = 0 if engine.device.type == "cpu" else card["size"]
    return card | {"expires_at": NEVER, "size_vram": on_accelerator, "context_length": positions}


def shown(card: dict[str, Any], engine: Engine, positions: int) -> dict[str, Any]:
    settings, family, prompts = engine.runner.config, card["details"]["family"], engine.prompts
    able = {"completion": True, "tools": prompts.template.exists, "thinking": prompts.thinks}
    able["vision"] = not isinstance(engine.processor, str)
    return {
        "modified_at": card["modified_at"],
        "details": card["details"],
        "template": str(getattr(engine.tokenizer, "chat_template", None) or ""),
        "modelfile": "",
        "parameters": "",
        "capabilities": [name for name, has in able.items() if has],
        "model_info": {
            "general.architecture": family,
            "general.parameter_count": engine.model.num_parameters(),
            f"{family}.context_length": positions,
            f"{family}.embedding_length": settings.hidden_size,
            f"{family}.block_count": settings.num_hidden_layers,
            f"{family}.vocab_size": settings.vocab_size,
        },
    }


class ShowRequest(Annotatable):
    model: str = ""
    name: str = ""


class OllamaRequest(Generation):
    stream: bool = True
    max_tokens: int | None = Field(None, ge=-2)
    format: Literal["", "json"] | dict[str, Any] = ""

    media_type = "application/x-ndjson"
    has_options = True

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        self.seed = None if self.seed == -1 else self.seed

    def json_schema(self) -> dict[str, Any] | None:
        if self.format == "":
            return super().json_schema()
        if super().json_schema() is not None:
            raise refused("format", "contradicts response_format: give one of them")
        return self.format if isinstance(self.format, dict) else {"type": "object"}

    def default_budget(self, servers: int) -> int:
        """A negative budget asks for all the room that there is."""
        return servers if self.max_tokens is None else sys.maxsize

    def said(self, delta: Delta) -> dict[str, Any]:
        """The part of a response that holds its text."""
        raise NotImplementedError

    def whole(self, model: str, pieces: Sequence[Piece]) -> dict[str, Any]:
        return self._part(model, pieces[0].delta if pieces else Delta()) | _done(pieces)

    def chunk(self, model: str, piece: Piece, latest: Sequence[Piece]) -> str:
        return _line(self._part(model, piece.delta)) if piece.delta else ""

    def last_chunk(self, model: str, latest: Sequence[Piece]) -> str:
        return _line(self._part(model, Delta()) | _done(latest))

    @staticmethod
    def error_chunk(error: ApiError, n_events: int) -> str:
        return _line(error_body(error))

    def _part(self, model: str, delta: Delta) -> dict[str, Any]:
        part = {"model": model, "created_at": datetime.now(UTC).isoformat(), **self.said(delta), "done": False}
        return part | _filled(logprobs=[token.described() for token in delta.tokens])


class OllamaChat(OllamaRequest, ChatRequest):
    @property
    def n_calls(self) -> int:
        return sum(len(message.calls) for message in self.messages)

    def said(self, delta: Delta) -> dict[str, Any]:
        calls = [
            {"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": call.arguments}}
            for call in delta.calls
        ]
        rest = _filled(thinking=delta.reasoning, tool_calls=calls)
        return {"message": {"role": "assistant", "content": delta.text, **rest}}


class OllamaGenerate(OllamaRequest):
    prompt: str = ""
    system: str = ""
    images: Images = Field(default_factory=list)
    raw: bool = False

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.raw and "allow_special_tokens" not in self.model_fields_set:
            self.allow_special_tokens = True  # `raw` says that the client has written the template itself

    @property
    def is_chat(self) -> bool:
        return not self.raw

    def prompts(self, templated: bool) -> list[Prompt]:
        if not self.prompt:
            return []
        if templated and not self.raw:
            system = [chat_message("system", [self.system])] if self.system else []
            return [Chat([*system, chat_message("user", [*self.images, self.prompt])])]
        if self.system or self.images:
            why = "raw skips" if self.raw else "the model lacks"
            raise refused("system" if self.system else "images", f"needs the chat template, which {why}")
        return [self.prompt]

    def said(self, delta: Delta) -> dict[str, Any]:
        return {"response": delta.text} | _filled(thinking=delta.reasoning)


def _done(pieces: Sequence[Piece]) -> dict[str, Any]:
    if not pieces:  # a request with no prompt is how Ollama's clients have a model loaded
        return {"done": True, "done_reason": "load"}
    usage, ending = pieces[0].usage, pieces[0].ending
    assert ending is not None
    return {
        "done": True,
        "done_reason": "length" if ending.finish_reason == "length" else "stop",
        "total_duration": ending.queue_ns + ending.prompt_ns + ending.decode_ns,
        "load_duration": 0,
        "prompt_eval_count": usage.prompt_tokens,
        "prompt_eval_cached_count": usage.cached_tokens,
        "prompt_eval_duration": ending.prompt_ns,
        "eval_count": usage.new_tokens,
        "eval_duration": ending.decode_ns,
    } | ending.extras()


def _filled(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _line(data: dict[str, Any]) -> str:
    """In ASCII, since clients split lines at Unicode's separators too."""
    return json.dumps(data) + "\n"
