"""Private. The `ragged-compile` command."""


class UsageError(Exception):
    """A mistake of the user's. It is shown as one message, with no traceback."""
