"""The way into a Transformers model, which leaves the model itself as it was."""
