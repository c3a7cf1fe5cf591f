"""Run `bwe` and run.sh in processes forked from multiprocessing's fork server.

Importing SciPy and PyTorch takes longer than most commands and jobs of the tests, so the server
imports them once. Each command and each job is still a process with its own state, output and exit
status. Only the exec of `bwe run`, utils/setup.sh, steps/run_step.sh and run.py are bypassed.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile
from unittest.mock import patch

import torch
from threadpoolctl import threadpool_limits

from bwe import cli
from bwe.jobs.gpus import list_visible_gpus
from bwe.recipe.engine.runner import StepRunner

_ROOT = Path(__file__).resolve().parents[2]
_LAUNCH_JOBS = StepRunner._run_launcher
_LIBRARIES = "matplotlib.figure", "onnx", "scipy.signal", "sklearn.mixture", "torch._dynamo"

# The server inherits the variable. OpenMP reads it on import, before a command could set it.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
multiprocessing.set_forkserver_preload([__name__, *_LIBRARIES])


def run_forked(command, cwd, env):
    """Run `command`, which starts with `bwe` or run.sh, and return its CompletedProcess."""
    target, args = cli.main, command
    if command[:2] == ["bwe", "run"]:  # It only starts run.sh, with BWE_HOME set.
        command = [str(_ROOT / "run.sh"), *command[2:]]
        env = env | {"BWE_HOME": str(Path(cwd or ".").resolve())}
    if command[0] != "bwe":
        stub_env = env | {"BWE_BIN": str(_ROOT / "tests/support/stubs")}
        script = subprocess.run(command, capture_output=True, cwd=cwd, env=stub_env, check=False)
        if not script.stdout.startswith(b"-P\0-m\0"):  # run.sh exited before it started Python.
            return script
        target, args = _call_recipe, os.fsdecode(script.stdout).split("\0")[2:-1]
        bin_directory = str(Path(sys.executable).parent)
        path = os.pathsep.join([bin_directory, str(_ROOT / "utils"), env["PATH"]])
        env = env | {"BWE_BIN": bin_directory, "PATH": path}  # As path.sh would set them.
    with NamedTemporaryFile() as stdout, NamedTemporaryFile() as stderr:
        process = multiprocessing.get_context("forkserver").Process(
            target=_run_child, args=(target, args, cwd or Path.cwd(), env, stdout.name, stderr.name)
        )
        process.start()
        process.join()
        return subprocess.CompletedProcess(command, process.exitcode, stdout.read(), stderr.read())


def _run_child(target, args, cwd, env, stdout_path, stderr_path):
    for descriptor, path in ((1, stdout_path), (2, stderr_path)):
        with Path(path).open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    # These libraries are loaded already, so the environment no longer sets their thread counts.
    thread_count = int(env.get("OMP_NUM_THREADS", 1))
    torch.set_num_threads(thread_count)
    threadpool_limits(thread_count, "blas")
    sys.argv = args
    target()


def _call_recipe():
    with patch.object(StepRunner, _LAUNCH_JOBS.__name__, _fork_jobs):
        runpy.run_module(sys.argv[0], run_name="__main__")


def _fork_jobs(runner, command, job_count):
    """Fork the jobs that `command` passes to steps/run_step.sh, unless they need a launcher."""
    _, _, *option_args, work_dir, step_name, attempt, log_name = command
    options = dict(arg.removeprefix("--").split("=", 1) for arg in option_args)
    if (
        not options["cmd"].startswith("run.py")
        or options["processes"] != "1"
        or list_visible_gpus()
    ):
        return _LAUNCH_JOBS(runner, command, job_count)
    cwd, env = Path(work_dir, ".jobs"), os.environ | {"OMP_NUM_THREADS": options["threads"]}
    processes = []
    for job in range(1, int(options["nj"]) + 1):
        log = Path(work_dir, f"exp/log/{log_name}.{job}.log")
        log.parent.mkdir(parents=True, exist_ok=True)
        args = [sys.argv[0], "job", "..", step_name, attempt, str(job)]
        process = multiprocessing.get_context("fork").Process(
            target=_run_child, args=(_call_recipe, args, cwd, env, log, log)
        )
        process.start()
        processes.append(process)
    for process in processes:
        process.join()
    return int(any(process.exitcode for process in processes)), ""
