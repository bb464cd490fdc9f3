"""Presses that evict while the model answers."""
