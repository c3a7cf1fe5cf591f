"""Runs the steps that run.sh lists, in order."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from bwe.models.work_dir import read_stored_settings
from bwe.recipe.engine.runner import StepRunner
from bwe.recipe.engine.task_cache import EER_TASK, TaskCache
from bwe.recipe.engine.workspace import prepare_job_directory
from bwe.recipe.plan.study import Study


class ScheduledStep(NamedTuple):
    """An `add_step` call in run.sh. `cmd` is empty for a step that runs in process."""

    stage: int
    title: str
    name: str
    cmd: str


def run_stages(
    studies: Sequence[Study],
    steps: Sequence[ScheduledStep],
    first_stage: int,
    nj: int,
    conf_dirs: Sequence[Path],
) -> None:
    """Run the stale tasks from `first_stage` on. Earlier stages must be up to date.

    Stored settings and results are unchanged until that check and stage 0's validation pass.
    In each stage, the first of `studies` runs last, since its tables include the others' rows.
    """
    start_time = time.monotonic()
    task_caches = {study: TaskCache(study) for study in reversed(studies)}
    for study, task_cache in task_caches.items():
        if not read_stored_settings(study.work_dir):
            task_cache.commit_settings()
    if skipped_steps := [step for step in steps if step.stage < first_stage]:
        valid_tasks = {s: _require_up_to_date(replace(s), skipped_steps) for s in task_caches}
        for study, task_cache in task_caches.items():
            task_cache.commit_settings(valid_tasks[study])
    for study in studies:
        prepare_job_directory(study, conf_dirs)
    pending_steps = (step for step in steps if step.stage >= first_stage)
    for (stage, title), group in groupby(pending_steps, lambda step: (step.stage, step.title)):
        minutes, seconds = divmod(int(time.monotonic() - start_time), 60)
        print(f"[{minutes}m{seconds}s] stage {stage}: {title}", flush=True)
        stage_steps = list(group)
        for study, task_cache in task_caches.items():
            if studies[1:]:
                print(f"  {study.model_name}", flush=True)
            # Each stage gets a copy of `study`, so that its cached properties expire with it.
            _run_steps(replace(study), stage_steps, nj)
            task_cache.commit_settings()
        if not all(task_caches[study].read_record(EER_TASK) for study in studies[1:]):
            task_caches[studies[0]].invalidate_results({EER_TASK})


def _require_up_to_date(study: Study, steps: Iterable[ScheduledStep]) -> set[str]:
    """Return the task names of `steps`, or raise BweError if any task is stale."""
    return {
        task.name
        for step in steps
        for task in StepRunner(study, step.name).require_up_to_date(step.stage)
    }


def _run_steps(study: Study, steps: Iterable[ScheduledStep], nj: int) -> None:
    for step in steps:
        StepRunner(study, step.name).run(step.cmd, nj)
