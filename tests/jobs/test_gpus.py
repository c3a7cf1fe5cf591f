"""Device selection, with mock GPU device files."""

import json
from contextlib import ExitStack
from dataclasses import asdict

import pytest
import torch

from bwe.errors import BweError
from bwe.jobs import gpus, grid
from bwe.jobs.local import launch_jobs
from bwe.jobs.request import JobRequest
from bwe.training import device


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A mock node with two GPU device files, and CUDA_VISIBLE_DEVICES unset."""
    for name in ("nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm"):
        (tmp_path / name).touch()
    monkeypatch.setattr(gpus, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.delenv(gpus.VISIBLE_DEVICES_VARIABLE, raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("options", "visible_ids", "expected_ids"),
    [([], None, ""), ([], "1", ""), (["--gpu", "1"], None, "0"), (["--gpu", "1"], "", "")],
)
def test_only_requested_gpus_are_visible_to_job(
    node, monkeypatch, options, visible_ids, expected_ids
):
    if visible_ids is not None:
        monkeypatch.setenv(gpus.VISIBLE_DEVICES_VARIABLE, visible_ids)
    launch_jobs([*options, "a.log", "printenv", gpus.VISIBLE_DEVICES_VARIABLE, ">", "visible_ids"])
    assert (node / "visible_ids").read_text() == f"{expected_ids}\n"
    assert (f"with GPU {expected_ids}" if expected_ids else "with no GPU") in (
        node / "a.log"
    ).read_text()


def test_gpu_request_without_gpu_prints_note(node, monkeypatch, capsys):
    monkeypatch.setenv(gpus.VISIBLE_DEVICES_VARIABLE, "-1")
    launch_jobs(["--gpu", "1", "a.log", "true"])
    assert "no GPU" in capsys.readouterr().err


def test_jobs_on_one_node_lock_different_gpus(node):
    with ExitStack() as first_locks:
        assert gpus.allocate_gpus(1, first_locks) == ["0"]
        with ExitStack() as second_locks, ExitStack() as third_locks:
            assert gpus.allocate_gpus(1, second_locks) == ["1"]
            with pytest.raises(BweError, match="requested 1 GPU"):
                gpus.allocate_gpus(1, third_locks)
    with ExitStack() as locks:
        assert gpus.allocate_gpus(2, locks) == ["0", "1"]


@pytest.mark.parametrize(
    ("variable", "value", "expected_ids"),
    [("SGE_HGR_gpu", "gpu3 gpu5", ["3", "5"]), (gpus.VISIBLE_DEVICES_VARIABLE, "6,7", ["6", "7"])],
)
def test_scheduler_gpu_assignment_takes_precedence(
    node, monkeypatch, variable, value, expected_ids
):
    monkeypatch.setenv(variable, value)
    assert (gpus.allocate_gpus(2, ExitStack()), gpus.allocate_gpus(0, ExitStack())) == (
        expected_ids,
        [],
    )


@pytest.mark.parametrize(
    ("command", "expected_count"),
    [
        ("run.py --gpu 1", 1),
        ("slurm.py --mem 4G --gpu 0", 0),
        ("sbatch --gres=gpu:v100:2", 2),
        ("sbatch --gpus-per-node=4", 4),
        ("qsub -l mem_free=8G,gpu=1", 1),
        ("sbatch --partition=gpu --mem 4G", 0),
    ],
)
def test_parses_gpu_count_from_command(command, expected_count):
    assert gpus.parse_gpu_count(command) == expected_count


def test_reports_torch_build_without_gpu_kernels(monkeypatch):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("no kernel image is available\nadvice")

    monkeypatch.setattr(device, "select_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    with pytest.raises(BweError, match=r"no kernel image is available\).*BWE_TORCH"):
        device.require_gpu()


def test_training_fails_early_if_gpu_is_unusable(
    tmp_path, run_tiny_recipe, expect_error, write_conf_dir
):
    conf_dir = write_conf_dir(bwe="--method=up", recipe="--down=false", augment="--speeds=")
    options = ["--conf-dir", conf_dir, "--stop-stage"]
    run_tiny_recipe(tmp_path, *options, 3)
    message = run_tiny_recipe(
        tmp_path, *options, 4, using=expect_error, env={gpus.VISIBLE_DEVICES_VARIABLE: "99"}
    )
    assert "requested a GPU" in message
    assert not list(tmp_path.glob("exp/*/model.safetensors"))


def test_grid_task_fails_on_node_without_gpu(node, monkeypatch):
    monkeypatch.setenv(gpus.VISIBLE_DEVICES_VARIABLE, "")
    request = JobRequest.parse(["--gpu", "1", "a.log", "touch", "marker"])
    (node / "request.json").write_text(json.dumps(asdict(request)))
    assert grid._run_task(node, 1, 1) == 1
    assert "requested 1 GPU" in (node / "a.log").read_text()
    assert not (node / "marker").exists()
