"""Job launchers with the interface of Kaldi's $cmd: local, Slurm and Grid Engine."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

NFS_TIMEOUT_SECONDS = 90
"""Maximum delay until a file written on another node is visible. NFS caches names for 60 s."""


def get_cpu_count() -> int:
    """Return the number of CPUs available to this process."""
    return os.process_cpu_count() or 1


def is_leader() -> bool:
    """Return whether this process has rank 0 under torchrun, or runs without torchrun."""
    return os.environ.get("RANK", "0") == "0"


def wait_for_files(
    directory: Path, is_complete: Callable[[], object], timeout_seconds: int = NFS_TIMEOUT_SECONDS
) -> None:
    """Poll `is_complete` until it is true or `timeout_seconds` have passed.

    This waits for files that other nodes wrote to `directory`. A timeout raises no error.
    """
    deadline = time.monotonic() + timeout_seconds
    while not is_complete() and time.monotonic() < deadline:
        with tempfile.NamedTemporaryFile(dir=directory):  # A write invalidates the NFS cache.
            time.sleep(0.5)
