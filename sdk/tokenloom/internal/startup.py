"""The error that stops a service before it is ready."""


class StartupError(Exception):
    """A cause that the operator can mend. The command prints its message as one line and exits with 1."""
