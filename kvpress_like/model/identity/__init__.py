"""Telling one model from another, and noticing that one has changed."""
