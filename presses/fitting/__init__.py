"""Presses that compare the compressed cache with the full one: to refit it, or to choose its size."""
