"""The scheduler-specific commands of Slurm and Grid Engine."""

import getpass
import os
import re
import shutil
import subprocess
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from bwe.errors import BweError

_FILTER_VARIABLE_PREFIXES = ("SQUEUE_", "SCANCEL_")
"""Environment variables with these prefixes can filter jobs out of squeue and scancel."""


class JobState(NamedTuple):
    """The state of a job array, as reported by the scheduler."""

    is_active: bool
    """Whether any task is pending or running."""
    pending_reason: str = ""
    """Why the tasks are pending, if none is running."""
    is_unschedulable: bool = False
    """Whether the tasks can never start with the submitted options."""
    has_terminated_tasks: bool = False
    """Whether the scheduler terminated any task. Such a task writes no status file."""


class Scheduler(ABC):
    """A grid scheduler. Each `job_id` parameter is a result of `parse_job_id`."""

    default_config_path: ClassVar[str]
    programs: ClassVar[tuple[str, str, str]]
    """The programs that submit, list and cancel jobs."""
    task_variable: ClassVar[str]
    array_flags: ClassVar[str]
    """Flags that submit an array job, print its id, and send each task's output to `<task>.out`."""
    limit_flags: ClassVar[str]

    @abstractmethod
    def query_state(self, job_id: str) -> JobState:
        """Query a job's state. If the scheduler does not respond, the job counts as active."""

    @abstractmethod
    def cancel_job(self, job_id: str) -> None:
        """Cancel all of a job's tasks."""

    @abstractmethod
    def describe_array_limit(self, stderr: str, last_index: int) -> str:
        """Describe the array size limit if `stderr` shows that a submission exceeded it.

        Otherwise return an empty string.
        """

    def is_job_active(self, job_id: str) -> bool:
        return self.query_state(job_id).is_active


def _run_command(*command: str) -> str | None:
    """Run `command` and return its stdout, or None if it fails."""
    environment = {
        name: v for name, v in os.environ.items() if not name.startswith(_FILTER_VARIABLE_PREFIXES)
    }
    result = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    return None if result.returncode else result.stdout


def parse_job_id(stdout: str) -> str:
    """Return the job id in a submit command's `stdout`, with any `;<cluster>`; empty if none."""
    job_ids = re.findall(r"^(\d+(?:;\S+)?)(?:\..*)?$", stdout, re.MULTILINE)
    return job_ids[-1] if job_ids else ""


class Slurm(Scheduler):
    default_config_path = "conf/slurm.conf"
    programs = "sbatch", "squeue", "scancel"
    task_variable = "SLURM_ARRAY_TASK_ID"
    array_flags = "--parsable --job-name={name} --output=%a.out --array={first}-{last}"
    limit_flags = "%{max_running_jobs}"

    _EXITED_STATES = frozenset({"COMPLETED", "FAILED"})
    _TERMINATED_STATES = frozenset(
        {"BOOT_FAIL", "CANCELLED", "DEADLINE", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
    )
    _UNSCHEDULABLE_REASONS = re.compile(
        r"Partition(Config|TimeLimit)|BadConstraints|DependencyNeverSatisfied"
        r"|(Account|QOS)NotAllowed|QOSMin\w+|(Assoc|QOS)Max\w+Per(Job|Node)\w*|MaxMemPerLimit"
    )
    """Pending reasons that depend on the job's request, not on the cluster load."""

    def _split_job_id(self, job_id: str) -> tuple[str, list[str]]:
        numeric_id, _, cluster_name = job_id.partition(";")
        return numeric_id, [f"--clusters={cluster_name}"] if cluster_name else []

    def query_state(self, job_id: str) -> JobState:
        numeric_id, cluster_flags = self._split_job_id(job_id)
        filter_flags = ["--all", "--states=all", f"--user={getpass.getuser()}", *cluster_flags]
        stdout = _run_command("squeue", "--noheader", "--format=%F %T %r", *filter_flags)
        if stdout is None:
            return JobState(True, "squeue does not respond")
        rows = [[*line.split(None, 2), "", ""] for line in stdout.splitlines()]
        tasks = [(state, reason) for row_id, state, reason, *_ in rows if row_id == numeric_id]
        final_states = self._EXITED_STATES | self._TERMINATED_STATES
        active_tasks = [(state, reason) for state, reason in tasks if state not in final_states]
        is_pending = all(state == "PENDING" for state, _ in active_tasks)
        reasons = sorted({reason for _, reason in active_tasks}) if is_pending else []
        return JobState(
            is_active=bool(active_tasks),
            pending_reason=", ".join(reasons),
            is_unschedulable=any(map(self._UNSCHEDULABLE_REASONS.fullmatch, reasons)),
            has_terminated_tasks=any(state in self._TERMINATED_STATES for state, _ in tasks),
        )

    def cancel_job(self, job_id: str) -> None:
        numeric_id, cluster_flags = self._split_job_id(job_id)
        _run_command("scancel", *cluster_flags, numeric_id)

    def describe_array_limit(self, stderr: str, last_index: int) -> str:
        if "MaxSubmit" in stderr:
            return "your limit on submitted jobs"
        if "Invalid job array specification" not in stderr:
            return ""
        slurm_config = shutil.which("scontrol") and _run_command("scontrol", "show", "config")
        size_match = re.search(r"^MaxArraySize *= *(\d+)", slurm_config or "", re.MULTILINE)
        if size_match and 0 < int(size_match[1]) <= last_index:
            return f"Slurm's MaxArraySize, which allows {int(size_match[1]) - 1}"
        return "Slurm's MaxArraySize or max_array_tasks"


class GridEngine(Scheduler):
    default_config_path = "conf/queue.conf"
    programs = "qsub", "qstat", "qdel"
    task_variable = "SGE_TASK_ID"
    array_flags = "-terse -N {name} -cwd -S /bin/bash -j y -o '$TASK_ID.out' -t {first}-{last}"
    limit_flags = " -tc {max_running_jobs}"

    def query_state(self, job_id: str) -> JobState:
        if (stdout := _run_command("qstat", "-u", getpass.getuser())) is None:
            return JobState(True, "qstat does not respond")
        states = {row[4] for row in map(str.split, stdout.splitlines()) if row[:1] == [job_id]}
        if not states or not all("qw" in state for state in states):
            return JobState(is_active=bool(states))
        reason = f"the state {', '.join(sorted(states))}, which `qalter -w v {job_id}` explains"
        if all("E" in state for state in states):  # The error state never clears itself.
            return JobState(True, "the error state Eqw", is_unschedulable=True)
        return JobState(True, reason)

    def cancel_job(self, job_id: str) -> None:
        _run_command("qdel", job_id)

    def describe_array_limit(self, stderr: str, last_index: int) -> str:
        limit_match = re.search(r"job with more than (\d+) tasks", stderr)
        return f"Grid Engine's max_aj_tasks, which allows {limit_match[1]}" if limit_match else ""


SCHEDULERS: dict[str, Scheduler] = {"slurm": Slurm(), "sge": GridEngine()}


def require_launcher(cmd: str) -> None:
    """Raise `BweError` unless the programs that `cmd`, a $cmd of cmd.sh, needs are on PATH."""
    launcher = "".join(cmd.split()[:1]).removeprefix("utils/")
    required_programs = [launcher]
    if scheduler := SCHEDULERS.get(launcher.removesuffix(".py")):
        required_programs += scheduler.programs
    for program in required_programs:
        if not shutil.which(program):
            raise BweError(
                f"cmd.sh: `{cmd}` needs the program {program!r}, which is not on PATH; "
                "add it there, or run on this machine with BWE_GRID=local"
            )
