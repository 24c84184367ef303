"""The `ragged-compile` command: its flags, the loading of models and texts, and its subcommands."""


class UsageError(Exception):
    """A mistake by the user. It is shown as one message, with no traceback."""
