"""Runs one step: finds its stale tasks, splits them into jobs, runs those and merges."""

import fcntl
import json
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from bwe.errors import BweError, format_error
from bwe.jobs import is_leader, wait_for_files
from bwe.jobs.gpus import list_visible_gpus, parse_gpu_count
from bwe.models.work_dir import read_json
from bwe.recipe.engine.model_backups import is_model_task, restore_model
from bwe.recipe.engine.step import Step
from bwe.recipe.engine.task_cache import Task
from bwe.recipe.plan.scripts import RECIPE_ROOT
from bwe.recipe.plan.study import JOBS_LOCK_FILE, STEP_STATE_DIRECTORY, Study
from bwe.recipe.steps import AUDIO_STEPS, KALDI_STEPS, STEPS
from bwe.util.files import compute_digest, write_lines
from bwe.util.options import require_choice
from bwe.util.progress import open_progress_bar

_LOG_TAIL_LINE_COUNT = 8
_NOTE_PREFIX = "note: "


class StepRunner:
    """Runs one step in one work dir, and communicates with its jobs via `step.state_directory`.

    plan.json records the task inputs and the job count, and persists after a failure. Each
    attempt file assigns the pending jobs to workers, the processes that $cmd launches.
    """

    def __init__(self, study: Study, name: str) -> None:
        require_choice("the step", name, STEPS)
        step_classes = STEPS | KALDI_STEPS if study.engine == "kaldi" else STEPS
        step_classes = step_classes if study.stores_features else step_classes | AUDIO_STEPS
        self.name = name
        self.step: Step[Any] = resolve_name(f"bwe.recipe.{step_classes[name]}")(study, name)
        self._plan_path = self.step.state_directory / "plan.json"

    def require_up_to_date(self, stage: int) -> list[Task]:
        """Return the tasks of a skipped step, or raise BweError if any is stale. Writes nothing."""
        if self.step.publishes_outputs and (stale_tasks := self.step.list_stale_tasks()):
            raise BweError(
                f"{self.step.work_dir / stale_tasks[0].directory}: the output of stage {stage} "
                f"({self.name}) is missing or out of date; rerun with --stage {stage}"
            )
        return self.step.list_tasks()

    def run(self, cmd: str, nj: int) -> None:
        """Run the stale tasks in up to `nj` jobs through `cmd`, or in process if `cmd` is empty."""
        step = self.step
        tasks = [task for task in step.list_stale_tasks() if not self._recover_task(task)]
        if not tasks:
            return
        if not step.validates_input:
            self._invalidate_results(tasks)
        if cmd:
            cmd = self._resolve_device(cmd)
            job_count = self._run_jobs(tasks, cmd, nj)
        else:
            self._reset_state(tasks, job_count := 1)
            with open_progress_bar(self.name) as progress:
                step.run_job(tasks, 1, 1, progress)
        for task in tasks:
            step.merge_outputs(task, job_count)
        # Publishing moves the job outputs, so a rerun must not resume from this plan.
        self._plan_path.unlink(missing_ok=True)
        if step.publishes_outputs:
            self._publish_outputs(tasks)
        for path in sorted(step.state_directory.glob("note.*")):
            _print_note(path.read_text("utf-8").strip())
        shutil.rmtree(step.state_directory)

    def _resolve_device(self, cmd: str) -> str:
        """Set `step.on_gpu`, and return `cmd`, with `--gpu 1` added if a local step prefers one."""
        launcher = Path(cmd.split()[0]).name
        if launcher == "run.py" and "--gpu" not in cmd and self.step.prefers_gpu:
            cmd += " --gpu 1"
        is_local = launcher.startswith("run.")
        self.step.on_gpu = bool(parse_gpu_count(cmd) and (list_visible_gpus() or not is_local))
        return cmd

    def _recover_task(self, task: Task) -> bool:
        """Try to update a stale task without running it, and return whether that succeeded.

        This applies if only the work dir has moved, or if the task's model has a matching backup.
        """
        step, task_cache = self.step, self.step.task_cache
        if task.sources_digest is None and task_cache.has_valid_outputs(task, step.version):
            task_cache.relocate_scp_paths(task)
            return True
        if not is_model_task(task.name):
            return False
        key = task_cache.compute_key(task, step.version)
        backup_path = restore_model(step.work_dir, task.name, key, step.get_temp_directory(task))
        if backup_path:
            self._publish_outputs([task])
            relative_path = backup_path.relative_to(step.work_dir)
            _print_note(f"restored the model in {task.directory} from {relative_path}")
        return bool(backup_path)

    def _invalidate_results(self, tasks: list[Task]) -> list[Task]:
        """Commit the settings, and delete the results that depend on changed tasks.

        Return the changed tasks: those of `tasks` that need more than a path update.
        """
        task_cache = self.step.task_cache
        changed_tasks = [
            task for task in tasks if not task_cache.has_valid_outputs(task, self.step.version)
        ]
        task_cache.commit_settings()
        task_cache.invalidate_results({task.name for task in changed_tasks})
        return changed_tasks

    def _publish_outputs(self, tasks: list[Task]) -> None:
        step = self.step
        backup_paths = step.task_cache.invalidate_colocated_tasks(self._invalidate_results(tasks))
        for name, backup_path in backup_paths.items():
            _print_note(
                f"the settings or the data of the model {Path(name).name} have changed; "
                f"the previous model is backed up in {backup_path.relative_to(step.work_dir)}"
            )
        for task in tasks:
            step.task_cache.publish_outputs(task, step.version)

    def _reset_state(self, tasks: list[Task], job_count: int) -> None:
        step = self.step
        shutil.rmtree(step.state_directory, ignore_errors=True)
        step.state_directory.mkdir(parents=True)
        for task in tasks:
            temp_directory = step.get_temp_directory(task)
            # A model's directories for other keys may contain checkpoints to resume from.
            if not is_model_task(task.name):
                for path in set(temp_directory.parent.glob("*.*")) - {temp_directory}:
                    shutil.rmtree(path)
            temp_directory.mkdir(parents=True, exist_ok=True)
        step.split_tasks(tasks, job_count)

    def _run_jobs(self, tasks: list[Task], cmd: str, nj: int) -> int:
        """Run the pending jobs, and return the total job count of the plan."""
        step, plan = self.step, read_json(self._plan_path)
        max_job_count = step.get_job_count(tasks, nj)
        input_digests = {task.name: self._compute_input_digest(task) for task in tasks}
        # Unchanged input digests indicate an interrupted run, whose finished jobs are reused.
        is_resumable = any(step.state_directory.glob("done.*")) and all(
            step.get_temp_directory(t).is_dir() for t in tasks
        )
        if plan.get("keys") != input_digests or not is_resumable:
            self._reset_state(tasks, max_job_count)
            plan = {"keys": input_digests, "jobs": max_job_count}
            write_lines(self._plan_path, [json.dumps(plan)])
        for pattern in ("error.*", "progress.*"):
            for path in list(step.state_directory.glob(pattern)):
                path.unlink()
        if pending_jobs := self._list_pending_jobs(plan["jobs"]):
            worker_jobs = [
                pending_jobs[offset::max_job_count]
                for offset in range(min(max_job_count, len(pending_jobs)))
            ]
            self._run_attempt(cmd, worker_jobs, plan["jobs"])
        return plan["jobs"]

    def _compute_input_digest(self, task: Task) -> str:
        """Return a digest of all inputs of the task's jobs, including paths and ark offsets."""
        records = map(self.step.task_cache.read_record, task.dependencies)
        return compute_digest([str(self.step.get_temp_directory(task)), *records])

    def _list_pending_jobs(self, job_count: int) -> list[int]:
        return [
            index
            for index in range(1, job_count + 1)
            if not (self.step.state_directory / f"done.{index}").exists()
        ]

    def _run_attempt(self, cmd: str, worker_jobs: list[list[int]], job_count: int) -> None:
        """Launch one worker per list of job indices in `worker_jobs`.

        Success is determined by the jobs' `done.N` marker files, not by the launcher's exit code.
        """
        step = self.step
        attempt_id = secrets.token_hex(4)
        pending_count = sum(map(len, worker_jobs))
        log_name = self.name if pending_count == job_count else f"{self.name}.retry"
        log_paths = [
            step.work_dir / f"exp/log/{log_name}.{worker_index}.log"
            for worker_index in range(1, len(worker_jobs) + 1)
        ]
        for path in log_paths:
            path.unlink(missing_ok=True)
        # The file name is unique, since a node may have cached an older file of the same name.
        attempt_record = read_json(self._plan_path) | {
            "shares": worker_jobs,
            "study": step.study.to_json(),
            "on_gpu": step.on_gpu,
        }
        write_lines(step.state_directory / f"attempt.{attempt_id}", [json.dumps(attempt_record)])
        options = {
            "cmd": cmd,
            "nj": len(worker_jobs),
            "threads": step.get_thread_count(),
            "processes": step.process_count,
        }
        command = ["bash", str(RECIPE_ROOT / "steps/run_step.sh")]
        command += [f"--{name}={value}" for name, value in options.items()]
        exit_code, launcher_output = self._run_launcher(
            [*command, str(step.work_dir), self.name, attempt_id, log_name], pending_count
        )
        if exit_code == 0:
            wait_for_files(step.state_directory, lambda: not self._list_pending_jobs(job_count))
        if failed_jobs := self._list_pending_jobs(job_count):
            log_path_by_job = {
                job_index: path
                for path, job_indices in zip(log_paths, worker_jobs, strict=True)
                for job_index in job_indices
            }
            raise self._build_job_error(failed_jobs, job_count, log_path_by_job, launcher_output)

    def _run_launcher(self, command: list[str], job_count: int) -> tuple[int, str]:
        """Run `command`, and display the jobs' progress and the launcher's notes.

        Return the launcher's exit code and its remaining output.
        """
        log_path, output_lines = self.step.state_directory / "launcher.log", list[str]()
        with log_path.open("w") as log_writer, log_path.open(errors="replace") as log_reader:
            # close_fds=False, so that the launcher inherits the lock on the work dir.
            launcher = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log_writer,
                stderr=log_writer,
                close_fds=False,
            )
            try:
                with open_progress_bar(self.name) as report_progress:
                    while launcher.returncode is None:
                        with suppress(subprocess.TimeoutExpired):
                            launcher.wait(1)
                        for line in log_reader.readlines():
                            if line.startswith(_NOTE_PREFIX):
                                _print_note(line.removeprefix(_NOTE_PREFIX).rstrip())
                            else:
                                output_lines.append(line)
                        report_progress(*self._read_progress(job_count))
            finally:
                launcher.wait()  # On Ctrl-C it cancels its jobs first.
        return launcher.returncode, "".join(output_lines).strip()

    def _read_progress(self, job_count: int) -> tuple[int, int, str]:
        reports = list(map(read_json, sorted(self.step.state_directory.glob("progress.*"))))
        fraction_done = sum(done / total for done, total, _ in reports) / job_count
        details = ", ".join(detail for _, _, detail in reports[:3] if detail)
        return round(1000 * fraction_done), 1000, details

    def _build_job_error(
        self,
        failed_jobs: list[int],
        job_count: int,
        log_path_by_job: dict[int, Path],
        launcher_output: str,
    ) -> BweError:
        jobs_with_error = [
            job_index
            for job_index in failed_jobs
            if (self.step.state_directory / f"error.{job_index}").exists()
        ]
        log_path = log_path_by_job[job_index := (jobs_with_error or failed_jobs)[0]]
        if jobs_with_error:
            cause = (self.step.state_directory / f"error.{job_index}").read_text("utf-8").strip()
            return BweError(f"{cause}\n  (job {job_index} of {job_count}; its log is {log_path})")
        if not log_path.exists():  # The job never started; the launcher's output has the cause.
            return BweError(
                launcher_output.removeprefix("error: ") or f"{log_path}: was never written"
            )
        tail = log_path.read_text("utf-8", "replace").splitlines()[-_LOG_TAIL_LINE_COUNT:]
        return BweError(
            f"{log_path}: job {job_index} of {job_count} did not finish; fix the cause and rerun\n"
            + "\n".join(tail)
        )


def _print_note(text: str) -> None:
    print(f"  {_NOTE_PREFIX}{text}", file=sys.stderr)


def run_worker(work_dir: Path, step_name: str, attempt_id: str, worker_index: int) -> None:
    """Run the jobs that an attempt assigns to `worker_index`, which is 1-based."""
    with (work_dir / JOBS_LOCK_FILE).open("a+") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_SH)
        attempt_path = work_dir / STEP_STATE_DIRECTORY / step_name / f"attempt.{attempt_id}"
        if not (attempt := read_json(attempt_path)):
            raise BweError(
                f"attempt {attempt_id} belongs to a run that has ended; nothing was done"
            )
        step = StepRunner(Study.from_json(work_dir, attempt["study"]), step_name).step
        step.on_gpu = attempt["on_gpu"]
        tasks = [task for task in step.list_tasks() if task.name in attempt["keys"]]
        for job_index in attempt["shares"][worker_index - 1]:
            _run_job(step, tasks, job_index, attempt["jobs"])


def _run_job(step: Step[Any], tasks: list[Task], job_index: int, job_count: int) -> None:
    last_report_time = 0.0

    def report_progress(done: int, total: int, detail: str) -> None:
        nonlocal last_report_time
        if is_leader() and (time.monotonic() > last_report_time + 1 or done == total):
            last_report_time = time.monotonic()
            write_lines(
                step.state_directory / f"progress.{job_index}", [json.dumps([done, total, detail])]
            )
            print(f"{done}/{total} {detail}", flush=True)

    try:
        if step.on_gpu and list_visible_gpus():  # The launcher reports a missing GPU.
            from bwe.training.device import format_device, require_gpu

            print(f"Running on {format_device(require_gpu())}", flush=True)
        step.run_job(tasks, job_index, job_count, report_progress)
    except (BweError, OSError) as error:
        write_lines(step.state_directory / f"error.{job_index}", [format_error(error)])
        raise
    if is_leader():
        (step.state_directory / f"done.{job_index}").touch()
