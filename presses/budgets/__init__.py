"""Presses that share the budget out unevenly among heads or layers."""
