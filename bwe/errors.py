"""The exception and the warning for invalid input, and their formatting on the command line."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class BweError(Exception):
    """An error that the user can fix. The message has the form `file:line: cause; fix`."""


class BweWarning(UserWarning):
    """A warning about questionable input. Commands print it as `note: ...`."""


def emit_warning(message: str) -> None:
    warnings.warn(message, BweWarning, stacklevel=2)


def format_error(error: BweError | OSError) -> str:
    """Return a one-line error message for the user."""
    if isinstance(error, BweError):
        return str(error)
    location = f"{error.filename}: " if error.filename else ""
    cause = error.strerror or error
    return f"{location}{cause}; check the path, its permissions and the free space"


def format_one_line(message: object) -> str:
    """Return a library's exception or a program's output as text, with whitespace collapsed."""
    return " ".join(str(message).split())


def format_last_line(stderr: bytes) -> str:
    """Return the last line of `stderr` as ` (line)`, or "" if there is none."""
    last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return last_line and f" ({last_line})"


@contextmanager
def add_error_context(location: object) -> Iterator[None]:
    """Re-raise a `BweError` or `OSError` as a `BweError` prefixed with `location`."""
    try:
        yield
    except (BweError, OSError) as error:
        raise BweError(f"{location}: {format_error(error)}") from error


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit without a traceback on invalid input or Ctrl-C, and print `BweWarning`s as notes."""
    default_formatter = warnings.formatwarning

    def format_warning(message: Warning | str, category: type[Warning], *args: Any) -> str:
        if category is BweWarning:
            return f"note: {message}\n"
        return default_formatter(message, category, *args)

    warnings.formatwarning = format_warning  # type: ignore[assignment]
    try:
        yield
    except BrokenPipeError:
        sys.exit(141)
    except (BweError, OSError) as error:
        sys.exit(f"error: {format_error(error)}")
    except MemoryError:
        sys.exit("error: out of memory; use smaller sizes in the settings, or a larger machine")
    except KeyboardInterrupt:
        sys.exit(130)
