"""slurm.py and sge.py: submit jobs as one array to a grid that shares this file system.

Each submission has a spool directory under `q/`, next to its logs. Each task writes its exit status
there, since the scheduler's status does not distinguish a cancelled task from a finished one.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

from bwe.errors import BweError, format_one_line
from bwe.jobs import NFS_TIMEOUT_SECONDS, wait_for_files
from bwe.jobs.gpus import VISIBLE_DEVICES_VARIABLE, allocate_gpus, parse_gpu_count
from bwe.jobs.queue_conf import build_submit_command
from bwe.jobs.request import JobRequest
from bwe.jobs.schedulers import SCHEDULERS, JobState, Scheduler, parse_job_id
from bwe.util.files import write_lines

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 3, 60  # The interval between scheduler queries.
_NOTE_DELAY_SECONDS = 60  # After this delay, normal pending reasons are reported too.
_NORMAL_PENDING_REASONS = ("None", "Priority", "Resources", "the state qw")
_LAUNCHER_OPTIONS = ("--config", "--max-jobs-run", "--nfs-seconds")
_CANCEL_TIMEOUT_SECONDS = 120


def launch_jobs(scheduler_name: str, arguments: Sequence[str]) -> None:
    """Submit the jobs that `arguments` describe, and wait for them. A stop signal cancels them."""
    scheduler, request = SCHEDULERS[scheduler_name], JobRequest.parse(arguments)
    submit_command, job_count = _build_array_command(scheduler, request), len(request.jobs)
    hint = f"fix {request.options.get('--config', scheduler.default_config_path)} or cmd.sh"
    nfs_timeout_seconds = request.get_int_option("--nfs-seconds", NFS_TIMEOUT_SECONDS)
    queue_directory = request.get_log_path(request.first).parent / "q"
    queue_directory.mkdir(parents=True, exist_ok=True)
    spool_directory = Path(tempfile.mkdtemp(dir=queue_directory)).absolute()
    gpu_count = _get_gpu_count(submit_command, scheduler, request)
    _write_script(spool_directory, scheduler, request, gpu_count)
    for job_index in request.jobs:
        request.get_log_path(job_index).unlink(missing_ok=True)

    # Handlers only record the signal, so it cannot interrupt between submission and reading the id.
    received_signals: list[int] = []
    for signal_number in _STOP_SIGNALS:
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
            signal.signal(signal_number, lambda received, _: received_signals.append(received))
    environment = dict(os.environ)
    environment.pop(VISIBLE_DEVICES_VARIABLE, None)  # GPU ids are host-specific.
    result = subprocess.run(
        f"{submit_command} job.sh",
        shell=True,
        cwd=spool_directory,
        capture_output=True,
        text=True,
        check=False,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        env=environment,
    )
    if not (job_id := parse_job_id(result.stdout)):
        shutil.rmtree(spool_directory)
        stderr = format_one_line(result.stderr or result.stdout)
        if limit := scheduler.describe_array_limit(stderr, request.last):
            raise BweError(f"{job_count} jobs in one array exceed {limit}; lower --nj")
        raise BweError(f"`{submit_command}` was rejected ({stderr}); {hint}")
    try:
        write_lines(spool_directory / "submitted", [f"{scheduler_name} {job_id}"])
        state = _wait_for_tasks(spool_directory, scheduler, job_id, job_count, received_signals)
        if not (state.is_active or state.has_terminated_tasks):
            wait_for_files(
                spool_directory,
                lambda: received_signals or _count_finished_tasks(spool_directory) == job_count,
                nfs_timeout_seconds,
            )
    finally:
        if _count_finished_tasks(spool_directory) < job_count:
            scheduler.cancel_job(job_id)
    if received_signals:
        raise KeyboardInterrupt
    if state.is_unschedulable:
        raise BweError(
            f"`{submit_command}` can never start ({state.pending_reason}), and is cancelled; {hint}"
        )
    statuses = [_collect_exit_status(spool_directory, request, index) for index in request.jobs]
    shutil.rmtree(spool_directory, ignore_errors=True)
    request.require_success(statuses)


def _build_array_command(scheduler: Scheduler, request: JobRequest) -> str:
    options = {n: v for n, v in request.options.items() if n not in _LAUNCHER_OPTIONS}
    config_path = Path(request.options.get("--config", scheduler.default_config_path))
    submit_command = build_submit_command(config_path, options)
    log_name = Path(request.log).name.partition(".")[0]
    name = "bwe." + re.sub(r"[^\w-]", "_", log_name, flags=re.ASCII)
    array_flags = scheduler.array_flags.format(name=name, first=request.first, last=request.last)
    if max_running_jobs := request.get_int_option("--max-jobs-run"):
        array_flags += scheduler.limit_flags.format(max_running_jobs=max_running_jobs)
    return " ".join(filter(None, [submit_command, shlex.join(request.flags), array_flags]))


def _get_gpu_count(submit_command: str, scheduler: Scheduler, request: JobRequest) -> int:
    """Return the GPU count per job. A conf file for a CPU-only grid may map --gpu to no flag."""
    gpu_count = request.get_int_option("--gpu")
    cpu_request = replace(request, options=request.options | {"--gpu": "0"})
    if gpu_count and _build_array_command(scheduler, cpu_request) != submit_command:
        return gpu_count
    return parse_gpu_count(submit_command)


def _write_script(
    spool_directory: Path, scheduler: Scheduler, request: JobRequest, gpu_count: int
) -> None:
    write_lines(spool_directory / "request.json", [json.dumps(asdict(request))])
    task_command = shlex.join(
        [sys.executable, "-P", "-m", "bwe.jobs.grid", str(spool_directory), str(gpu_count)]
    )
    write_lines(
        spool_directory / "job.sh",
        [
            "#!/bin/bash",
            f"cd {shlex.quote(str(Path.cwd()))} || exit 1",
            f"export PATH={shlex.quote(os.environ['PATH'])}",
            "[ ! -f path.sh ] || . ./path.sh",
            f'exec {task_command} "${scheduler.task_variable}"',
        ],
    )


def _count_finished_tasks(spool_directory: Path) -> int:
    return len(list(spool_directory.glob("status.*")))


def _wait_for_tasks(
    spool_directory: Path,
    scheduler: Scheduler,
    job_id: str,
    job_count: int,
    received_signals: list[int],
) -> JobState:
    """Wait until the tasks have finished or cannot start. Return the last state queried."""
    start_time = last_poll_time = time.monotonic()
    state, reported_reasons = JobState(is_active=True), {""}
    while (
        not received_signals
        and _count_finished_tasks(spool_directory) < job_count
        and state.is_active
        and not state.is_unschedulable
    ):
        time.sleep(0.2)
        now = time.monotonic()
        poll_seconds = min(_MIN_POLL_SECONDS + (now - start_time) / 20, _MAX_POLL_SECONDS)
        if now > last_poll_time + poll_seconds:
            last_poll_time, state = now, scheduler.query_state(job_id)
            reason = "" if state.is_unschedulable else state.pending_reason
            is_early = now < start_time + _NOTE_DELAY_SECONDS
            is_normal_wait = is_early and reason.startswith(_NORMAL_PENDING_REASONS)
            if reason not in reported_reasons and not is_normal_wait:
                reported_reasons.add(reason)
                print(f"note: job {job_id} is waiting: {reason}", file=sys.stderr, flush=True)
    return state


def _collect_exit_status(spool_directory: Path, request: JobRequest, job_index: int) -> int:
    """Return a task's exit status. If it wrote none, append the scheduler's output to its log."""
    if (status_path := spool_directory / f"status.{job_index}").exists():
        return int(status_path.read_bytes())
    log_path, output_path = request.get_log_path(job_index), spool_directory / f"{job_index}.out"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("ab") as log_file:
        log_file.write(output_path.read_bytes() if output_path.exists() else b"")
        log_file.write(b"# Did not end: cancelled, out of time or memory, or its node failed\n")
    return 1


def cancel_orphaned_jobs(log_directory: Path) -> None:
    """Cancel the jobs of killed launchers, and wait until the scheduler no longer lists them."""
    for record_path in log_directory.glob("q/*/submitted"):
        scheduler_name, job_id = record_path.read_text("utf-8").split()
        scheduler, deadline = SCHEDULERS[scheduler_name], time.monotonic() + _CANCEL_TIMEOUT_SECONDS
        while all(map(shutil.which, scheduler.programs)) and scheduler.is_job_active(job_id):
            if time.monotonic() > deadline:
                raise BweError(
                    f"{record_path}: job {job_id} of an earlier run may still be on the grid; "
                    "cancel it, and delete this file"
                )
            scheduler.cancel_job(job_id)
            time.sleep(1)
        shutil.rmtree(record_path.parent, ignore_errors=True)


def _run_task(spool_directory: Path, gpu_count: int, job_index: int) -> int:
    request = JobRequest(**json.loads((spool_directory / "request.json").read_bytes()))
    with ExitStack() as locks:
        try:
            status = request.run_job(job_index, allocate_gpus(gpu_count, locks))
        except BweError as error:
            write_lines(request.get_log_path(job_index), [f"error: {error}"])
            status = 1
    write_lines(spool_directory / f"status.{job_index}", [str(status)])
    return status


if __name__ == "__main__":
    sys.exit(bool(_run_task(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))))
