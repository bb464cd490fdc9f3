"""Ollama's routes: their prompts, and the forms of their responses and errors."""

import hashlib
import json
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic import Field

from .errors import ApiError, refused
from .fields import Chat, Generation, Message, Prompt
from .tickets import Ending, Piece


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


class OllamaRequest(Generation):
    stream: bool = True
    max_tokens: int | None = Field(None, ge=-2)

    media_type = "application/x-ndjson"
    nested = ("options", "chat_template_kwargs")

    def model_post_init(self, context: Any) -> None:
        self.seed = None if self.seed == -1 else self.seed

    def default_budget(self, servers: int) -> int:
        """A negative budget asks for all the room that there is."""
        return servers if self.max_tokens is None else sys.maxsize

    def text(self, text: str) -> dict[str, Any]:
        """The part of a response that holds its text."""
        raise NotImplementedError

    def whole(self, model: str, pieces: Sequence[Piece]) -> dict[str, Any]:
        return self._done(model, pieces[0].text, pieces[0].ending) if pieces else self._done(model, "", None)

    def chunk(self, model: str, piece: Piece) -> str:
        return _line(self._part(model, piece.text)) if piece.text else ""

    def last_chunk(self, model: str, endings: Sequence[Ending]) -> str:
        return _line(self._done(model, "", next(iter(endings), None)))

    def error_chunk(self, error: ApiError) -> str:
        return _line(error_body(error))

    def _part(self, model: str, text: str) -> dict[str, Any]:
        return {"model": model, "created_at": datetime.now(UTC).isoformat(), **self.text(text), "done": False}

    def _done(self, model: str, text: str, ending: Ending | None) -> dict[str, Any]:
        if ending is None:  # a request with no prompt is how Ollama's clients have a model loaded
            return self._part(model, text) | {"done": True, "done_reason": "load"}
        return self._part(model, text) | {
            "done": True,
            "done_reason": ending.finish_reason,
            "total_duration": ending.queue_ns + ending.prompt_ns + ending.decode_ns,
            "load_duration": 0,
            "prompt_eval_count": ending.prompt_tokens,
            "prompt_eval_cached_count": ending.cached_tokens,
            "prompt_eval_duration": ending.prompt_ns,
            "eval_count": ending.new_tokens,
            "eval_duration": ending.decode_ns,
            "compression": ending.compression,
        }


class OllamaChat(OllamaRequest):
    messages: list[Message] = Field(default_factory=list)

    def prompts(self, templated: bool) -> list[Prompt]:
        return [Chat(self.messages)] if self.messages else []

    def text(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text}}


class OllamaGenerate(OllamaRequest):
    prompt: str = ""
    system: str = ""
    raw: bool = False

    def model_post_init(self, context: Any) -> None:
        super().model_post_init(context)
        if self.raw and "allow_special_tokens" not in self.model_fields_set:
            self.allow_special_tokens = True  # `raw` says that the client has written the template itself

    def prompts(self, templated: bool) -> list[Prompt]:
        if not self.prompt:
            return []
        if templated and not self.raw:
            system = [Message(role="system", content=self.system)] if self.system else []
            return [Chat([*system, Message(role="user", content=self.prompt)])]
        if self.system:
            raise refused(
                "system", "needs the chat template, which " + ("raw skips" if self.raw else "the model lacks")
            )
        return [self.prompt]

    def text(self, text: str) -> dict[str, Any]:
        return {"response": text}


def _line(data: dict[str, Any]) -> str:
    """In ASCII, since clients split lines at Unicode's separators too."""
    return json.dumps(data) + "\n"
