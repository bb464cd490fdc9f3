"""Presses that score each entry, and keep the best of each head."""
