"""The error that commands report without a traceback."""

from importlib.util import find_spec


class InputError(ValueError):
    """A file, setting or argument cannot be used. The message names it and the cause."""


def require_extra(module: str, extra: str | None = None) -> None:
    """Raise InputError unless `module` is installed. `extra` installs it, by default `module`."""
    if find_spec(module) is None:
        raise InputError(
            f"{module} is not installed. Install foresight-train's '{extra or module}' extra."
        )
