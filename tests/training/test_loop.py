import runpy

import numpy as np
import pytest
import torch

from bwe.errors import BweError
from bwe.training import loop, precision, weights


def train_linear_map(**options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)
    )

    def sample_batch(rng):
        return [rng.standard_normal((64, 3), np.float32)]

    def compute_loss(progress, x):
        error = model(x)[:, 0] - x @ torch.tensor([1.0, -2, 0.5]) + torch.randn(64) / 99
        return error.square().mean()

    loop.train_model(
        model,
        sample_batch,
        compute_loss,
        step_count=200,
        learning_rate=0.05,
        weight_decay=0,
        seed=0,
        **options,
    )
    return model


@pytest.mark.parametrize("bfloat16", [False, True])
def test_learns_linear_map(monkeypatch, bfloat16):
    monkeypatch.setattr(precision, "_has_bfloat16", lambda device_type: bfloat16)
    np.testing.assert_allclose(
        train_linear_map()(torch.eye(3))[:, 0].detach(), [1, -2, 0.5], atol=0.15
    )


def test_loader_workers_give_identical_weights(monkeypatch):
    expected = loop.to_arrays(train_linear_map())
    monkeypatch.setattr(loop, "count_loader_workers", lambda device: 2)
    np.testing.assert_equal(loop.to_arrays(train_linear_map()), expected)


def test_averaging_returns_mean_of_last_weights():
    model, snapshots = torch.nn.Linear(2, 2), []
    loop.train_model(
        model,
        lambda rng: [rng.standard_normal(2, np.float32)],
        lambda progress, x: model(x).sum(),
        step_count=20,
        learning_rate=0.1,
        weight_decay=0,
        seed=0,
        averaged_fraction=0.5,
        progress=lambda *_: snapshots.append(model.weight.detach().clone()),
    )
    np.testing.assert_allclose(
        model.weight.detach(), torch.stack(snapshots[10:]).mean(0), atol=1e-6
    )


@pytest.mark.parametrize("fraction", [0, 0.9])
def test_resumed_run_matches_uninterrupted_run(tmp_path, monkeypatch, fraction):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    steps = []

    def interrupt_once(step, total, status):
        steps.append(step)
        if len(steps) == 90:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_linear_map(
            checkpoint_path=tmp_path / "checkpoint",
            progress=interrupt_once,
            averaged_fraction=fraction,
        )
    resumed = train_linear_map(
        checkpoint_path=tmp_path / "checkpoint", progress=interrupt_once, averaged_fraction=fraction
    )
    assert len(steps) == 201
    np.testing.assert_equal(
        loop.to_arrays(resumed), loop.to_arrays(train_linear_map(averaged_fraction=fraction))
    )


def test_rejects_newer_and_corrupt_weight_files(tmp_path):
    weights.save_weights(tmp_path / "a", "tdnn", {"w": np.ones(9)}, {}, version=99)
    with pytest.raises(BweError, match="upgrade"):
        weights.load_weights(tmp_path / "a", "tdnn")
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-5])
    with pytest.raises(BweError, match="damaged"):
        weights.load_weights(tmp_path / "a", "tdnn")


TRAINING_SCRIPT = """
import os, sys, numpy as np, torch
from bwe.training import loop
torch.manual_seed(0)
model = torch.nn.Linear(3, 2)
steps = iter(range(20))
def sample_batch(rng):
    step = next(steps)
    rank_rngs = [np.random.default_rng([0, step, rank]) for rank in (0, 1)]
    for rank_rng in rank_rngs:
        rank_rng.integers(2**62)  # The loop first draws a seed for PyTorch.
    rngs = [rng] if "RANK" in os.environ else rank_rngs
    return [np.vstack([g.normal(size=(9, 3)) for g in rngs])]
compute_loss = lambda progress, x: (model(x.float()) - 1).square().mean()
loop.train_model(
    model, sample_batch, compute_loss, step_count=20, learning_rate=0.1, weight_decay=0, seed=0
)
np.save(os.environ.get("RANK", "single"), model.weight.detach())
"""


def test_two_process_training_matches_single_process_on_both_batches(
    tmp_path, run_command, monkeypatch
):
    (tmp_path / "train.py").write_text(TRAINING_SCRIPT)
    monkeypatch.chdir(tmp_path)
    runpy.run_path("train.py")
    run_command("torchrun", "--standalone", "--nproc-per-node", 2, "train.py", cwd=tmp_path)
    first, second, single = (np.load(tmp_path / f"{name}.npy") for name in (0, 1, "single"))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, single, atol=1e-4)
