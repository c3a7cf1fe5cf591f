"""slurm.py and setup.sh with stub commands, for cases that one node without NFS cannot cover."""

import fcntl
import os
import shutil
import sys

import pytest

from bwe.jobs import grid

# The task's status file is held in delayed/, to simulate NFS latency.
SBATCH_STUB = """
mkdir "$GRID/delayed"
SLURM_ARRAY_TASK_ID=1 bash job.sh >/dev/null && mv status.1 "$GRID/delayed"
echo "$PWD" >"$GRID/spool"
echo "77;other"
"""
SQUEUE_STUB = """
echo "$*" >>"$GRID/queries"
[[ $* == *--clusters=other* && -z $SQUEUE_PARTITION ]] || exit 0
echo "CLUSTER: other"
sed -n "$(wc -l <"$GRID/queries")p" "$GRID/responses"
"""


@pytest.fixture
def launch_job(tmp_path, repo_root, monkeypatch):
    programs = {
        "sbatch": SBATCH_STUB,
        "squeue": SQUEUE_STUB,
        "scancel": 'echo "$*" >"$GRID/cancelled"',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("GRID", str(tmp_path))
    monkeypatch.setenv("SQUEUE_PARTITION", "debug")
    monkeypatch.setattr(grid.signal, "signal", lambda *_: None)
    clock = {"now": 0.0, "end_time": None}

    def launch_job(responses, delay_seconds=0):
        """Return the number of squeue queries, on a simulated clock.

        The status file appears `delay_seconds` after the last of the `responses`.
        """

        def advance_clock(seconds):
            clock["now"] += seconds
            queries_path = tmp_path / "queries"
            if (
                not clock["end_time"]
                and queries_path.exists()
                and queries_path.read_text().count("\n") >= len(responses)
            ):
                clock["end_time"] = clock["now"]
            if clock["end_time"] and clock["now"] > clock["end_time"] + delay_seconds:
                for status_path in tmp_path.glob("delayed/*"):
                    shutil.move(status_path, (tmp_path / "spool").read_text().strip())

        monkeypatch.setattr(grid.time, "sleep", advance_clock)
        monkeypatch.setattr(grid.time, "monotonic", lambda: clock["now"])
        (tmp_path / "responses").write_text("".join(f"{response}\n" for response in responses))
        config = ["--config", str(repo_root / "conf/slurm.conf")]
        grid.launch_jobs("slurm", [*config, str(tmp_path / "a.log"), "true"])
        return (tmp_path / "queries").read_text().count("\n")

    return launch_job


def test_polls_job_on_other_cluster_despite_squeue_variables(launch_job):
    assert launch_job(["77 PENDING Priority", *["77 RUNNING None"] * 4]) == 5


def test_accepts_status_file_delayed_over_a_minute(launch_job, tmp_path):
    launch_job(["77 COMPLETED None"], delay_seconds=75)
    assert not (tmp_path / "cancelled").exists()


def test_missing_status_file_fails_job(launch_job):
    with pytest.raises(grid.BweError, match="1 of 1 jobs failed"):
        launch_job(["77 COMPLETED None"], delay_seconds=1000)


def test_prints_one_note_per_unusual_or_prolonged_pending_reason(launch_job, capsys):
    launch_job(
        ["77 PENDING Resources", *["77 PENDING JobHeldAdmin"] * 2, *["77 PENDING Priority"] * 20]
    )
    notes = [line.rpartition(": ")[2] for line in capsys.readouterr().err.splitlines()]
    assert notes == ["JobHeldAdmin", "Priority"]


def test_cancels_unschedulable_job_on_its_cluster(launch_job, tmp_path):
    with pytest.raises(grid.BweError, match=r"can never start \(QOSMaxWallDurationPerJobLimit"):
        launch_job(["77 PENDING QOSMaxWallDurationPerJobLimit"], delay_seconds=1000)
    assert (tmp_path / "cancelled").read_text() == "--clusters=other 77\n"


def test_setup_opens_lock_file_for_writing(tmp_path, repo_root, expect_error):
    """NFS rejects an exclusive lock on a read-only file. The Python stub reports the mode."""
    (tmp_path / "utils").mkdir()
    for name in ("utils/setup.sh", "pyproject.toml", ".python-version"):
        shutil.copy(repo_root / name, tmp_path / name)
    report_mode_code = (
        f"import fcntl; exit(f'error: mode {{fcntl.fcntl(8, {fcntl.F_GETFL}) & {os.O_ACCMODE}}}')"
    )
    (python := tmp_path / "python").write_text(
        f'#!/bin/bash\n[[ $2 != *flock* ]] || exec {sys.executable} -c "{report_mode_code}"\n'
    )
    python.chmod(0o755)
    message = expect_error(tmp_path / "utils/setup.sh", env={"PYTHON": str(python)})
    assert int(message.split()[-1]) in (os.O_WRONLY, os.O_RDWR)


@pytest.mark.parametrize("is_old", [True, False])
def test_setup_clears_venv_only_for_older_python(tmp_path, repo_root, run_command, is_old):
    """The stubs pass every check but the old version's, and exit with 9 when creating the venv."""
    for name in ("utils", ".venv/bin", ".venv/lib"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("utils/setup.sh", "pyproject.toml", ".python-version"):
        shutil.copy(repo_root / name, tmp_path / name)
    scripts = {"python": "[[ $2 != venv ]] || exit 9", ".venv/bin/python": f"exit {int(is_old)}"}
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    run_command(tmp_path / "utils/setup.sh", env={"PYTHON": str(tmp_path / "python")}, status=9)
    assert (tmp_path / ".venv/lib").exists() != is_old
