"""The grid launchers, on real one-node clusters."""

import shlex
import signal
import subprocess
import sys
import time

import pytest

from bwe.errors import BweError
from bwe.jobs.grid import cancel_orphaned_jobs
from bwe.jobs.queue_conf import build_submit_command
from bwe.jobs.schedulers import SCHEDULERS


@pytest.fixture(scope="module")
def slurm(start_cluster):
    with start_cluster("slurm") as scheduler_name:
        if not scheduler_name:
            pytest.skip("Slurm is not installed; .ci/run names the packages")
        yield scheduler_name


@pytest.fixture(scope="module")
def sge(start_cluster):
    with start_cluster("sge") as scheduler_name:
        if not scheduler_name:
            pytest.skip("Grid Engine is not installed; .ci/run names the packages")
        yield scheduler_name


@pytest.fixture(params=SCHEDULERS)
def scheduler_name(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def start_launcher(scheduler_name, repo_root, tmp_path):
    def start_launcher(*args):
        config = ["--config", repo_root / SCHEDULERS[scheduler_name].default_config_path]
        command = [sys.executable, repo_root / f"utils/{scheduler_name}.py", *config, *args]
        # A shell's background job ignores Ctrl-C, and so would its children.
        return subprocess.Popen(
            command,
            cwd=tmp_path,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    return start_launcher


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


def wait_for_job_id(log_directory):
    return wait_until(lambda: list(log_directory.glob("q/*/submitted")))[0].read_text().split()[1]


def test_runs_all_jobs_and_fails_if_one_fails(start_launcher, tmp_path):
    launcher = start_launcher(
        "--max-jobs-run",
        "2",
        "JOB=2:4",
        "log/a.JOB.log",
        "echo",
        "a  JOB",
        "|",
        "tee",
        "out.JOB",
        "&&",
        "test",
        "JOB",
        "!=",
        "3",
    )
    assert "1 of 3 jobs failed; see log/a.3.log" in launcher.communicate()[1]
    assert (tmp_path / "out.4").read_text() == "a  4\n"
    assert "(code 0)" in (tmp_path / "log/a.2.log").read_text()


def test_fails_if_running_or_pending_tasks_are_cancelled(scheduler_name, start_launcher, tmp_path):
    # Slurm reports a cancellation, so its launcher must not wait for the timeout.
    nfs_timeout_seconds = "1" if scheduler_name == "sge" else "1000"
    options = ["--max-jobs-run", "1", "--nfs-seconds", nfs_timeout_seconds]
    launcher = start_launcher(*options, "JOB=1:2", "JOB.log", "sleep", "100")
    wait_until((tmp_path / "1.log").exists)
    SCHEDULERS[scheduler_name].cancel_job(wait_for_job_id(tmp_path))
    assert "2 of 2 jobs failed" in launcher.communicate()[1]
    assert "cancelled" in (tmp_path / "2.log").read_text()


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_sigint_or_next_run_cancels_jobs(scheduler_name, start_launcher, tmp_path, stop_signal):
    launcher = start_launcher("JOB=1:6", "JOB.log", "sleep", "200")
    job_id = wait_for_job_id(tmp_path)
    assert SCHEDULERS[scheduler_name].is_job_active(job_id)
    launcher.send_signal(stop_signal)
    launcher.communicate()
    if stop_signal == signal.SIGKILL:
        assert SCHEDULERS[scheduler_name].is_job_active(job_id)
        cancel_orphaned_jobs(tmp_path)
    assert wait_until(lambda: not SCHEDULERS[scheduler_name].is_job_active(job_id))


def test_rejected_submission_reports_scheduler_error(start_launcher):
    stderr = start_launcher("--gpu", "1", "a.log", "true").communicate()[1]
    assert "was rejected (" in stderr
    assert "gres" in stderr or "gpu" in stderr.partition("rejected")[2]


def test_array_size_error_suggests_lower_nj(scheduler_name, start_launcher):
    max_job_count = {"slurm": 1000, "sge": 75000}[scheduler_name]  # The schedulers' defaults.
    stderr = start_launcher(f"JOB=1:{max_job_count + 1}", "JOB.log", "true").communicate()[1]
    assert f"allows {max_job_count}; lower --nj" in stderr


@pytest.mark.parametrize("scheduler_name", ["slurm"], indirect=True)
def test_cancels_unschedulable_job(start_launcher, tmp_path, monkeypatch):
    monkeypatch.setenv("SQUEUE_NAMES", "another job")
    stderr = start_launcher("--time", "2-0", "a.log", "true").communicate()[1]
    assert "can never start (PartitionTimeLimit)" in stderr
    assert wait_until(lambda: not SCHEDULERS["slurm"].is_job_active(wait_for_job_id(tmp_path)))


def test_recipe_on_slurm_retries_only_failed_job(
    slurm,
    tmp_path,
    repo_root,
    work_dir,
    read_eer_table,
    run_tiny_recipe,
    expect_error,
    write_conf_dir,
):
    """A corrupt clip fails one job. After its repair only that job reruns, with the same EERs."""
    output_directory, corrupt_path = tmp_path / "my JOB's work", tmp_path / "corrupt"
    clip_path = output_directory / "data/synthetic_voices/eval/synth0001/0/1.wav"
    # Corrupt the clip at submission, since stage 0 would detect an earlier change.
    corrupting_command = (
        f"command test ! -e {corrupt_path} || mv {corrupt_path} {shlex.quote(str(clip_path))}; "
    )
    cpu_only_conf = (repo_root / "conf/slurm.conf").read_text().replace("--gres=gpu:$0", "")
    (write_conf_dir(bwe="--method=nbwe") / "slurm.conf").write_text(
        cpu_only_conf.replace("command ", corrupting_command)
    )
    options = ["--conf-dir", tmp_path / "conf", "--nj", 4, "--stop-stage"]
    env = {"BWE_GRID": "slurm"}
    run_tiny_recipe(output_directory, *options, 2, env=env)
    corrupt_path.write_bytes(bytes(len(original_bytes := clip_path.read_bytes())))
    assert f"{clip_path}: is not audio" in run_tiny_recipe(
        output_directory, *options, 7, env=env, using=expect_error
    )
    clip_path.write_bytes(original_bytes)
    run_tiny_recipe(output_directory, *options, 7, "--nj", 2, env=env)
    retry_logs = output_directory.glob("exp/log/features.retry.*")
    assert [log.name for log in retry_logs] == ["features.retry.1.log"]
    assert (output_directory / "exp/log/q").is_dir()
    actual, expected = read_eer_table(output_directory), read_eer_table(work_dir)
    assert actual == {name: expected[name] for name in actual}


def test_maps_options_to_submit_flags_like_kaldi(tmp_path):
    path = tmp_path / "queue.conf"
    path.write_text(
        "# comment\r\ncommand qsub -cwd\r\noption mem=* -l mem_free=$0,ram_free=$0\n"
        "option mem=0 # none\n"
        "option num_threads=* -pe smp $0\ndefault gpu=0\n"
        "option gpu=0 -q all.q\noption gpu=* -l gpu=$0"
    )
    assert build_submit_command(path, {"--mem": "0"}) == "qsub -cwd -q all.q"
    assert build_submit_command(path, {"--gpu": "2", "--mem": "4G", "--num-threads": "3"}) == (
        "qsub -cwd -l gpu=2 -l mem_free=4G,ram_free=4G -pe smp 3"
    )
    with pytest.raises(BweError, match="has no rule for --time"):
        build_submit_command(path, {"--time": "1:00"})
    path.write_text("command qsub\noptoin mem=* x\n")
    with pytest.raises(BweError, match=r"queue\.conf:2: cannot read"):
        build_submit_command(path, {})
