"""Log output and progress bars. Both go to stderr, so that stdout carries only results."""

import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Console
from rich.progress import Progress

from foresight_train.utils.errors import InputError

logger = logging.getLogger(__name__)

# Markup is off because messages quote users' text.
_stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Writes through the progress bars' console, so that a message does not garble a bar."""

    def emit(self, record: logging.LogRecord) -> None:
        _stderr.print(self.format(record))


_HANDLER = _ConsoleHandler()


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Iterator[T]:
    """Yield `items`, and show a progress bar if stderr is a terminal."""
    with Progress(
        console=_stderr,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=_stderr.file is sys.stderr,
        disable=not _stderr.is_terminal,
    ) as bar:
        yield from bar.track(items, total, description=description)


def redirect_library_stderr() -> None:
    """Send what other libraries write to stderr to stdout. Our own log stays on stderr."""
    _stderr.file = os.fdopen(os.dup(sys.stderr.fileno()), "w")
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())


def run_command(app: Callable[..., object], arguments: Sequence[str] | None) -> None:
    """Run a command-line app with logging on, and report bad input without a traceback."""
    for package in "foresight_train", "foresight_annotator":
        package_logger = logging.getLogger(package)
        package_logger.addHandler(_HANDLER)
        package_logger.setLevel(logging.INFO)
        package_logger.propagate = False  # verl and DeepSpeed add handlers to the root logger.
    # Exiting through an exception lets context managers remove partial outputs.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        app(arguments)
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Flushing stdout at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (InputError, OSError) as error:
        logger.error("Error: %s", error)
        sys.exit(1)
