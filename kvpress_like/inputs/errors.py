"""The refusals that a server answers in its own terms."""


class OptionError(ValueError):
    """Its arguments are the option's name, and the rest of a sentence that begins with it."""

    def __str__(self) -> str:
        return " ".join(self.args)


class TooLongError(ValueError):
    """A prompt that cannot fit the model's positions."""
