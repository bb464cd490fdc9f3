"""From text and messages to token ids, and from a reply back to its reasoning, text and tool calls."""
