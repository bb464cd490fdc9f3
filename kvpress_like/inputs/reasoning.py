"""The markers that thinking models put around their reasoning."""

ANALYSIS = "<|channel|>analysis<|message|>"  # gpt-oss's
MESSAGE_END = "<|end|><|start|>assistant"
CHANNEL = "<|channel>"
THOUGHT = f"{CHANNEL}thought"  # Gemma 4's
REASONING = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
    THOUGHT: "<channel|>",
    ANALYSIS: "<|channel|>final<|message|>",
}
"""What opens the reasoning, and what closes it."""
MARKERS = (*REASONING, *REASONING.values())


def left_open(text: str) -> str:
    """The marker of the reasoning that `text` ends inside, or ""."""
    return next((start for start, end in REASONING.items() if text.rfind(start) > text.rfind(end)), "")


def reasoning_end(text: str) -> int:
    """Where the last closed reasoning of `text` ends; 0 if it has none."""
    return max(at + len(end) if (at := text.rfind(end)) >= 0 else 0 for end in REASONING.values())
