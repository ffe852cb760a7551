"""The error that commands report as one line."""


class InputError(ValueError):
    """Something that the user supplied cannot be used. The message names it and the cause."""
