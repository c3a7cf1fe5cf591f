"""Parsing of a $cmd line, and execution and logging of one of its jobs."""

import os
import re
import shlex
import socket
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bwe.errors import BweError
from bwe.jobs.gpus import VISIBLE_DEVICES_VARIABLE

USAGE = """Usage: run.py|slurm.py|sge.py [--OPTION VALUE ...] [JOB=1:N] LOG COMMAND...

Every JOB in LOG and COMMAND is replaced by the job index. The exit status is 0 if all jobs
succeed, and otherwise 1. docs/grid.md lists the options."""
_FLAG_VALUE_COUNTS = {"-V": 0, "-pe": 2}  # Grid Engine flags; all others take one value.


@dataclass(frozen=True)
class JobRequest:
    """A parsed $cmd line. Its fields are the keys of a grid submission's request.json.

    `options` are the `--name value` pairs, and `flags` the arguments passed on to the scheduler.
    `variable`, `first` and `last` are the parts of `JOB=1:N`.
    """

    options: dict[str, str]
    flags: list[str]
    variable: str
    first: int
    last: int
    log: str
    command: str

    @classmethod
    def parse(cls, arguments: Sequence[str]) -> JobRequest:
        args, options, flags = list(arguments), {}, list[str]()
        variable, first, last = "", 1, 1
        while len(args) > 1:
            if job_range := re.fullmatch(r"(\w+)=(\d+)(?::(\d+))?", args[0]):
                variable = job_range[1]
                first = int(job_range[2])
                last = int(job_range[3] or job_range[2])
                if not 1 <= first <= last:
                    raise BweError(f"{args[0]}: is not a valid job range; write it as JOB=1:N")
                del args[0]
            elif args[0].startswith("--"):
                name, value, *args = args
                options[name] = value
            elif args[0].startswith("-"):
                arg_count = 1 + _FLAG_VALUE_COUNTS.get(args[0], 1)
                flags, args = flags + args[:arg_count], args[arg_count:]
            else:
                break
        if len(args) < 2:
            raise BweError(f"a log and a command are needed\n{USAGE}")
        if last > first and variable not in args[0]:
            raise BweError(
                f"{args[0]}: all jobs would write to the same log; put {variable} in its name"
            )
        command = " ".join(map(_quote_arg, args[1:]))
        return cls(options, flags, variable, first, last, args[0], command)

    @property
    def jobs(self) -> range:
        return range(self.first, self.last + 1)

    def get_int_option(self, name: str, default: int = 0) -> int:
        """Return the value of the integer option `name`, or `default` if it was not specified."""
        if not (value := self.options.get(name, str(default))).isdecimal():
            raise BweError(f"{name}: cannot read {value!r}; write a non-negative integer")
        return int(value)

    def _substitute_job_index(self, text: str, job_index: int) -> str:
        return text.replace(self.variable, str(job_index)) if self.variable else text

    def get_log_path(self, job_index: int) -> Path:
        return Path(self._substitute_job_index(self.log, job_index))

    def run_job(self, job_index: int, gpus: Sequence[str]) -> int:
        """Run one job on this host with only `gpus` visible, and return its exit status."""
        command = self._substitute_job_index(self.command, job_index)
        log_path = self.get_log_path(job_index)
        start_time = time.monotonic()
        log_path.parent.mkdir(parents=True, exist_ok=True)
        location = f"{socket.gethostname()}, with {'GPU ' + ','.join(gpus) if gpus else 'no GPU'}"
        log_path.write_text(f"# {command}\n# Started at {time.ctime()} on {location}\n#\n", "utf-8")
        with log_path.open("a", encoding="utf-8") as log_file:
            # Inherited descriptors stay open: one of them is the lock on the work dir.
            status = subprocess.call(
                ["bash", "-c", command],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                env=os.environ | {VISIBLE_DEVICES_VARIABLE: ",".join(gpus)},
                close_fds=False,
            )
            elapsed_seconds = time.monotonic() - start_time
            log_file.write(
                f"# Ended (code {status}) at {time.ctime()}, after {elapsed_seconds:.0f} s\n"
            )
        return status

    def require_success(self, statuses: Sequence[int]) -> None:
        """Raise `BweError` unless every exit status in `statuses` is 0."""
        failed_jobs = [index for index, status in zip(self.jobs, statuses, strict=True) if status]
        if failed_jobs:
            raise BweError(
                f"{len(failed_jobs)} of {len(statuses)} jobs failed; "
                f"see {self.get_log_path(failed_jobs[0])}"
            )


def _quote_arg(arg: str) -> str:
    """Quote `arg` only if it is empty or has whitespace, so that | and > work as in run.pl."""
    if arg and not re.search(r"\s", arg):
        return arg
    return shlex.quote(arg) if '"' in arg else f'"{arg}"'
