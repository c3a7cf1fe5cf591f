"""Kill the demo at random times, fill its disk, and check that reruns give identical tables.

Usage: python benchmarks/interruptions.py [KILL_COUNT [SMALL_DISK]] [-- run.sh options]
The kills are spread over the stages, and each is followed by a rerun in the same work dir.
SMALL_DISK is an empty directory on a dedicated file system of 1 to 2 GB, such as a tmpfs.
"""

import hashlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from timing import ROOT

STAGE_PATTERN = r"] stage (\d+)"
separator_index = [*sys.argv, "--"].index("--")
arguments, options = sys.argv[1:separator_index], sys.argv[separator_index + 1 :]
kill_count = int(arguments[0]) if arguments else 20


def start_recipe(work_dir: Path) -> subprocess.Popen[str]:
    command = [str(ROOT / "run.sh"), "--work-dir", str(work_dir), *options]
    return subprocess.Popen(
        command, text=True, start_new_session=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def run_and_read_tables(work_dir: Path) -> list[bytes]:
    output = (process := start_recipe(work_dir)).communicate()[0]
    if process.returncode:
        sys.exit(f"the rerun failed:\n{output}")
    return [path.read_bytes() for path in sorted(work_dir.glob("exp/results/*.tsv"))]


def check_tables(work_dir: Path, label: str) -> None:
    is_identical = run_and_read_tables(work_dir) == expected_tables
    print(f"{label}: {'identical tables' if is_identical else 'TABLES DIFFER'}", flush=True)
    if not is_identical:
        sys.exit(1)


def find_last_stage(output: str) -> str:
    return ["set-up", *re.findall(STAGE_PATTERN, output)][-1]


def iterate_stages(process: subprocess.Popen[str]) -> Iterator[int]:
    """Yield each stage's number as it begins."""
    assert process.stdout
    return (int(match[1]) for line in process.stdout if (match := re.search(STAGE_PATTERN, line)))


with tempfile.TemporaryDirectory() as temp_directory:
    reference_work_dir = Path(temp_directory, "reference")
    work_dir = Path(temp_directory, "killed")
    rng = random.Random(0)
    with start_recipe(reference_work_dir) as process:
        stage_start_times = [time.monotonic() for _ in iterate_stages(process)]
    expected_tables, killed_stages = run_and_read_tables(reference_work_dir), []
    checksum = hashlib.sha256(b"".join(expected_tables)).hexdigest()[:16]
    print(f"Table checksum of an uninterrupted run: {checksum}")
    for stage, fraction in sorted(
        (n % (len(stage_start_times) - 1), rng.random()) for n in range(kill_count)
    ):
        with start_recipe(work_dir) as process:
            if stage not in iterate_stages(process):
                sys.exit(f"the rerun failed before stage {stage}")
            time.sleep(fraction * (stage_start_times[stage + 1] - stage_start_times[stage]))
            os.killpg(process.pid, signal.SIGKILL)
            killed_stages.append(max([stage, *iterate_stages(process)]))
    check_tables(work_dir, f"killed in stages {killed_stages}")
    for disk in map(Path, arguments[1:]):
        failed_stages, filler_path = list[str](), disk / "filler"
        for free_mib in (0.05, 30, 100, 50, 2):  # Free disk space for each attempt.
            with filler_path.open("wb") as file:
                filler_bytes = shutil.disk_usage(disk).free - int(free_mib * 2**20)
                os.posix_fallocate(file.fileno(), 0, filler_bytes)
            output = (process := start_recipe(disk / "work")).communicate()[0]
            filler_path.unlink()
            if process.returncode:
                suffix = " (traceback)" if "Traceback" in output else ""
                failed_stages.append(find_last_stage(output) + suffix)
        check_tables(disk / "work", f"out of space in stages {failed_stages}")
