"""Mutual exclusion of training runs that have the same output."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bwe.errors import BweError


@contextmanager
def lock_output(output_path: Path, lock_path: Path) -> Iterator[None]:
    """Lock the file `lock_path`, and delete it on exit. Raise if another run holds the lock."""
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with lock_path.open("a") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BweError(
                f"{output_path}: another run is writing it; choose another output path"
            ) from None
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)
