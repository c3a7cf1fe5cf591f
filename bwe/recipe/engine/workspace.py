"""Locks a work dir for one run, and prepares it for jobs."""

import fcntl
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from bwe.errors import BweError
from bwe.jobs.grid import cancel_orphaned_jobs
from bwe.kaldi.install import install_kaldi
from bwe.recipe.plan.scripts import RECIPE_ROOT
from bwe.recipe.plan.study import JOBS_LOCK_FILE, STEP_STATE_DIRECTORY, Study
from bwe.util.files import write_lines


@contextmanager
def lock_work_dir(work_dir: Path) -> Iterator[None]:
    """Lock `work_dir` exclusively until this run and all of its local jobs have exited.

    Grid jobs can outlive a killed run. Those submitted by slurm.py or sge.py are cancelled here;
    those of other launchers hold a lock while they run.
    """
    (work_dir / JOBS_LOCK_FILE).parent.mkdir(parents=True, exist_ok=True)
    with (work_dir / ".lock").open("a") as run_lock:
        _acquire_lock(run_lock, work_dir)
        os.set_inheritable(run_lock.fileno(), True)
        cancel_orphaned_jobs(work_dir / "exp/log")
        with (work_dir / JOBS_LOCK_FILE).open("a+") as jobs_lock:
            _acquire_lock(jobs_lock, work_dir)
            for attempt_path in work_dir.glob(f"{STEP_STATE_DIRECTORY}/*/attempt.*"):
                attempt_path.unlink()
        yield


def prepare_job_directory(study: Study, conf_dirs: Sequence[Path]) -> None:
    """Write the path.sh and conf/ that launchers expect into .jobs; install Kaldi if needed."""
    job_directory = (study.work_dir / JOBS_LOCK_FILE).parent
    bin_directory, path_sh = (
        shlex.quote(str(raw_path))
        for raw_path in (Path(sys.executable).parent, RECIPE_ROOT / "path.sh")
    )
    write_lines(job_directory / "path.sh", [f"export BWE_BIN={bin_directory}", f". {path_sh}"])
    (job_directory / "conf").mkdir(exist_ok=True)
    for conf_dir in conf_dirs:
        for path in conf_dir.glob("*.conf"):
            shutil.copyfile(path, job_directory / "conf" / path.name)
    if study.kaldi and not os.environ.get("KALDI_ROOT"):
        install_kaldi(study.kaldi)


def _acquire_lock(file: IO[str], work_dir: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise BweError(
            f"{work_dir}: another run, or one of its jobs, is using it; "
            "wait, or choose another --work-dir"
        ) from None
