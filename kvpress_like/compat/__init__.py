"""kvpress's protocol, so that its users' code runs unchanged."""

from typing import Any

LISTED = (
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Phi3ForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Gemma3ForConditionalGeneration",
)


def __getattr__(name: str) -> Any:
    """`SUPPORTED_MODELS` is kvpress's list. Nothing here reads it: each model is checked when it is first used."""
    if name != "SUPPORTED_MODELS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import transformers

    return tuple(getattr(transformers, model) for model in LISTED)
