"""Internal entry points of run.sh and steps/run_step.sh. Not a public interface."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from bwe.errors import exit_on_error
from bwe.jobs.process import configure_process


@click.group()
def main() -> None:
    pass


@main.command()
@click.argument("root_directory", type=Path)
@click.option("--step", "steps", type=(int, str, str, str), multiple=True)
@click.option("--stage", "first_stage", type=int)
@click.option("--nj", type=int)
@click.option("--cmd", "cmds", multiple=True)
@click.option("--eg")
@click.option("--corpus", type=Path)
@click.option("--work-dir", "work_dir", type=Path)
@click.option("--conf-dir", "conf_dirs", type=Path, multiple=True)
@click.option("--bwe-config", type=Path)
@click.option("--engine", default="native")
@click.option("--extractor", "extractors", multiple=True)
@click.option("--channel")
@click.option("--skip-bad-clips")
def run(
    root_directory: Path,
    steps: tuple[tuple[int, str, str, str], ...],
    first_stage: int,
    nj: int,
    cmds: tuple[str, ...],
    **options: Any,
) -> None:
    """Validate the settings, run the steps in order, and print the results."""
    from bwe.jobs.schedulers import require_launcher
    from bwe.recipe.engine.schedule import ScheduledStep, run_stages
    from bwe.recipe.engine.workspace import lock_work_dir
    from bwe.recipe.plan.configure import list_conf_dirs, plan_studies, run_preflight_checks
    from bwe.recipe.report.summary import format_summary

    studies = plan_studies(root_directory, **options)
    for cmd in cmds:
        require_launcher(cmd)
    for study in studies:
        for note in run_preflight_checks(study):
            print(f"note: {note}", file=sys.stderr)
    with exit_on_error(), ExitStack() as locks:  # Click would exit with 1 on Ctrl-C.
        for study in studies:
            locks.enter_context(lock_work_dir(study.work_dir))
            print(f"Working in {study.work_dir}", flush=True)
        conf_dirs = list_conf_dirs(root_directory, studies[0].eg, options["conf_dirs"])
        run_stages(studies, [ScheduledStep(*step) for step in steps], first_stage, nj, conf_dirs)
        print(format_summary(studies[0]), end="")


@main.command()
@click.argument("work_dir", type=Path)
@click.argument("step_name")
@click.argument("attempt_id")
@click.argument("worker_index", type=int)
def job(work_dir: Path, step_name: str, attempt_id: str, worker_index: int) -> None:
    """Run the jobs of a step that are assigned to one worker."""
    from bwe.recipe.engine.runner import run_worker

    run_worker(work_dir.resolve(), step_name, attempt_id, worker_index)


configure_process()
with exit_on_error():
    main()
