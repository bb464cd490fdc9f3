"""Presses that score entries by what the model needs of them to repeat the context."""
