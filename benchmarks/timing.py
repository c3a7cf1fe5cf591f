"""Time whole processes, including start-up and child processes."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
# A forked child inherits its parent's peak RSS, so a small intermediate process runs the script.
_MEASURE_SCRIPT = """
import os, resource, sys, time
start = time.perf_counter()
status = os.spawnlp(os.P_WAIT, "bash", "bash", "-e", "-o", "pipefail", "-c", sys.argv[1])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print("\\n", usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(status)
"""


class Timing(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    peak_mib: float
    """Peak RSS of the largest process."""
    stdout: str

    def __str__(self) -> str:
        return f"{self.cpu_seconds:.2f} CPU s, {self.wall_seconds:.2f} s, {self.peak_mib:.0f} MiB"


def measure_script(
    script: str, cwd: Path, thread_count: int | None = 1, **environment: str
) -> Timing:
    """Time a bash script, and exit if it fails. `thread_count=None` sets no thread limit."""
    libraries = ("OMP", "OPENBLAS", "MKL") if thread_count else ()
    thread_limits = {f"{name}_NUM_THREADS": str(thread_count) for name in libraries}
    process = subprocess.run(
        [sys.executable, "-S", "-c", _MEASURE_SCRIPT, script],
        cwd=cwd,
        capture_output=True,
        text=True,
        check=False,
        env=os.environ | thread_limits | environment,
    )
    if process.returncode:
        sys.exit(f"{script}\nfailed:\n{process.stderr[-3000:]}")
    stdout, _, usage_line = process.stdout.rpartition("\n ")
    cpu_seconds, wall_seconds, peak_mib = map(float, usage_line.split())
    return Timing(cpu_seconds, wall_seconds, peak_mib, stdout)
