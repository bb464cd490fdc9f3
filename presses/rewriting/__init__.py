"""Presses that change the keys or values that stay."""
