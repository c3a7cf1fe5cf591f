import pytest

from bwe.errors import BweError
from bwe.jobs.local import launch_jobs


@pytest.fixture(autouse=True)
def _use_temp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_substitutes_job_index_and_interprets_pipes(tmp_path):
    launch_jobs(
        [
            "--mem",
            "4G",
            "JOB=2:3",
            "log/JOB/a.log",
            "echo",
            "a  JOB",
            'say "JOB"',
            "|",
            "tee",
            "out.JOB",
        ]
    )
    assert (tmp_path / "out.3").read_text() == 'a  3 say "3"\n'
    lines = (tmp_path / "log/2/a.log").read_text().splitlines()
    assert [line for line in lines if not line.startswith("#")] == ['a  2 say "2"']
    assert lines[-1].startswith("# Ended (code 0)")


def test_runs_all_jobs_and_fails_if_one_fails(tmp_path):
    with pytest.raises(BweError, match=r"1 of 3 jobs failed; see 2\.log"):
        launch_jobs(["JOB=1:3", "JOB.log", "test", "JOB", "!=", "2"])
    assert "(code 0)" in (tmp_path / "3.log").read_text()


def test_max_jobs_run_limits_concurrency(tmp_path):
    launch_jobs(
        [
            "--max-jobs-run",
            "1",
            "JOB=1:4",
            "JOB.log",
            *["mkdir", "lock", "&&", "sleep", "0.05", "&&", "rmdir", "lock"],
        ]
    )
    assert all("(code 0)" in (tmp_path / f"{job}.log").read_text() for job in range(1, 5))


def test_assigns_distinct_gpu_to_each_job(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    launch_jobs(
        ["--gpu", "1", "JOB=1:2", "JOB.log", "echo", "$CUDA_VISIBLE_DEVICES", ">", "out.JOB"]
    )
    assert {(tmp_path / f"out.{job}").read_text() for job in (1, 2)} == {"4\n", "6\n"}


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("JOB=0:2 JOB.log true", "is not a valid job range"),
        ("JOB=1:2 a.log true", "put JOB in its name"),
        ("--gpus 1 a.log true", "did you mean --gpu"),
        ("a.log", "a log and a command"),
    ],
)
def test_rejects_invalid_arguments(command_line, message):
    with pytest.raises(BweError, match=message):
        launch_jobs(command_line.split())
