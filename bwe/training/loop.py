"""The training loop of every network: schedule, progress and checkpoints."""

import copy
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from bwe.errors import BweError, emit_warning
from bwe.jobs import get_cpu_count
from bwe.jobs.process import retain_freed_memory
from bwe.training.device import format_device, select_device
from bwe.training.muon import Muon
from bwe.training.weights import load_weights, save_weights
from bwe.util.progress import Progress, ignore_progress

type BatchSampler = Callable[[np.random.Generator], Sequence[np.ndarray]]
type LossFunction = Callable[..., torch.Tensor]
"""Takes the completed fraction of training, from 0 to 1, and then the batch's arrays as tensors."""

CHECKPOINT_SECONDS = 20
_PROBE_SIZE = 64


def to_arrays(model: nn.Module) -> dict[str, np.ndarray]:
    """Return a model's weights, for `save_weights`."""
    return {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}


def load_arrays(model: nn.Module, arrays: dict[str, np.ndarray]) -> None:
    """Load the result of `to_arrays` into `model`."""
    model.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})


def train_model(
    model: nn.Module,
    sample_batch: BatchSampler,
    compute_loss: LossFunction,
    *,
    step_count: int,
    learning_rate: float,
    weight_decay: float,
    seed: int,
    averaged_fraction: float = 0,
    max_seconds: float = math.inf,
    checkpoint_path: Path | None = None,
    progress: Progress = ignore_progress,
) -> None:
    """Train `model` in place, and leave it in evaluation mode.

    Linear and convolutional weights are optimised by Muon, and all other parameters by AdamW. The
    learning rate warms up over the first 5% of `step_count`, then decays linearly to zero. The
    final weights are averaged over the last `averaged_fraction` of the steps. If the steps would
    take longer than `max_seconds`, the schedule follows the elapsed time instead.

    Each step is seeded by `seed` and the step index only, so a run resumed from `checkpoint_path`
    ends with the same weights as an uninterrupted one. A checkpoint whose first batch differs is
    ignored, with a warning. Under torchrun, each process samples its own batch, and the gradients
    are averaged.
    """
    retain_freed_memory(1024)
    rank = _init_distributed()
    matrices = dict.fromkeys(_iterate_weight_matrices(model))
    optimisers: list[torch.optim.Optimizer] = [Muon(list(matrices), learning_rate, weight_decay)]
    if other_parameters := [p for p in model.parameters() if p not in matrices]:
        optimisers.append(torch.optim.AdamW(other_parameters, learning_rate, weight_decay=0))
    averaged_model = copy.deepcopy(model) if averaged_fraction else None
    saved_modules = nn.ModuleList([model, averaged_model]) if averaged_model else model
    first_step, elapsed_seconds = 0, 0.0
    probe = _compute_data_probe(sample_batch, seed) if checkpoint_path else []
    if checkpoint_path and checkpoint_path.exists():
        first_step, elapsed_seconds = _load_checkpoint(
            checkpoint_path, saved_modules, optimisers, probe
        )
    device = next(model.parameters()).device
    first_averaged_step = int((1 - averaged_fraction) * step_count)
    batches = DataLoader(
        _BatchDataset(sample_batch, seed, rank),
        batch_size=None,
        sampler=range(first_step, step_count),
        num_workers=(worker_count := count_loader_workers(device)),
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork" if worker_count else None,  # Closures cannot be pickled.
    )
    if distributed.is_initialized():
        compute_loss = DistributedDataParallel(
            _LossModule(model, compute_loss), forward_sync_buffers=False
        )
    model.train()
    last_save_time, smoothed_loss = time.monotonic(), 0.0
    start_time = last_save_time - elapsed_seconds
    for step, (step_seed, batch) in enumerate(batches, first_step):
        # `schedule_step` equals `step`, unless the elapsed time is ahead of the step count.
        schedule_step = max(step, step_count * (time.monotonic() - start_time) / max_seconds)
        if schedule_step >= step_count:
            break
        torch.manual_seed(step_seed)
        model.zero_grad()
        tensors = [tensor.to(device, non_blocking=True) for tensor in batch]
        loss = compute_loss(schedule_step / step_count, *tensors)
        if not loss.isfinite():
            raise BweError(f"training diverged at step {step}; lower --learning-rate")
        loss.backward()
        rate_scale = min(
            (schedule_step + 1) / (0.05 * step_count),
            (step_count - schedule_step) / (0.95 * step_count),
            1,
        )
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = learning_rate * rate_scale
            optimiser.step()
        if averaged_model and step >= first_averaged_step:
            interpolate_weights(averaged_model, model, 1 / (step - first_averaged_step + 1))
        smoothed_loss += (loss.item() - smoothed_loss) / min(step - first_step + 1, 50)
        status = f"loss {smoothed_loss:.3f} on {format_device(device)}"
        progress(int(schedule_step) + 1, step_count, status)
        is_save_due = time.monotonic() - last_save_time >= CHECKPOINT_SECONDS
        if checkpoint_path and rank == 0 and is_save_due:
            metadata = {"step": step + 1, "seconds": time.monotonic() - start_time, "probe": probe}
            _save_checkpoint(checkpoint_path, saved_modules, optimisers, metadata)
            last_save_time = time.monotonic()
    if averaged_model:
        interpolate_weights(model, averaged_model, 1)
    model.eval()
    if distributed.is_initialized():
        distributed.destroy_process_group()


def _iterate_weight_matrices(model: nn.Module) -> Iterator[torch.Tensor]:
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
            yield module.weight
        elif isinstance(module, nn.ParameterList):
            yield from module


def count_loader_workers(device: torch.device) -> int:
    """Return the number of processes that prefetch batches for a GPU; 0 on the CPU."""
    if device.type != "cuda":
        return 0
    cpus_per_process = get_cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(max(cpus_per_process - 1, 1), 8)


class _BatchDataset(Dataset):
    def __init__(self, sample_batch: BatchSampler, seed: int, rank: int) -> None:
        self._sample_batch, self._seed, self._rank = sample_batch, seed, rank

    def __getitem__(self, step: int) -> tuple[int, Sequence[np.ndarray]]:
        rng = np.random.default_rng([self._seed, step, self._rank])
        return int(rng.integers(2**62)), self._sample_batch(rng)


def interpolate_weights(target: nn.Module, source: nn.Module, fraction: float) -> None:
    """Interpolate the weights of `target` towards those of `source` by `fraction`, in place."""
    for target_weights, source_weights in zip(
        target.state_dict().values(), source.state_dict().values(), strict=True
    ):
        if target_weights.is_floating_point():
            target_weights.lerp_(source_weights, fraction)


def _init_distributed() -> int:
    """Join torchrun's process group, and return this process's rank; 0 for a single process."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return 0
    if (device := select_device()).type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return distributed.get_rank()


class _LossModule(nn.Module):
    """A model's loss as one module, whose gradients DistributedDataParallel can average."""

    def __init__(self, model: nn.Module, compute_loss: LossFunction) -> None:
        super().__init__()
        self.model, self.forward = model, compute_loss


def _compute_data_probe(sample_batch: BatchSampler, seed: int) -> list[float]:
    """Return evenly spaced values of the first batch. Unlike a hash, they tolerate rounding."""
    _, batch = _BatchDataset(sample_batch, seed, 0)[0]
    return [float(x) for array in batch for x in array.flat[:: array.size // _PROBE_SIZE + 1]]


def _save_checkpoint(
    path: Path, model: nn.Module, optimisers: list[torch.optim.Optimizer], metadata: object
) -> None:
    arrays = to_arrays(model)
    for optimiser_index, optimiser in enumerate(optimisers):
        for parameter_index, state in optimiser.state_dict()["state"].items():
            for name, tensor in state.items():
                arrays[f"{optimiser_index}/{parameter_index}/{name}"] = tensor.cpu().numpy()
    save_weights(path, "checkpoint", arrays, metadata)


def _load_checkpoint(
    path: Path, model: nn.Module, optimisers: list[torch.optim.Optimizer], probe: list[float]
) -> tuple[int, float]:
    """Restore `model` and `optimisers`. Return the completed step count and the elapsed seconds."""
    arrays, metadata = load_weights(path, "checkpoint")
    saved_probe = metadata.get("probe", probe)
    if len(saved_probe) != len(probe) or not np.allclose(saved_probe, probe, rtol=0.01, atol=0.01):
        emit_warning(f"{path}: was trained on other data, so training starts at step 0")
        return 0, 0.0
    states = [optimiser.state_dict() for optimiser in optimisers]
    for key in [key for key in arrays if "/" in key]:
        optimiser_index, parameter_index, name = key.split("/")
        parameter_state = states[int(optimiser_index)]["state"].setdefault(int(parameter_index), {})
        parameter_state[name] = torch.tensor(arrays.pop(key))
    load_arrays(model, arrays)
    for optimiser, state in zip(optimisers, states, strict=True):
        optimiser.load_state_dict(state)
    return int(metadata["step"]), metadata.get("seconds", 0.0)
