"""From a call's arguments to the engine's requests, and back to results."""
