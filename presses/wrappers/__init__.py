"""Presses that run an inner press on parts of the context, or several presses in turn."""
