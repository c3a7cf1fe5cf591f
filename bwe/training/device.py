"""PyTorch device selection."""

import os

import torch

from bwe.errors import BweError
from bwe.jobs.gpus import VISIBLE_DEVICES_VARIABLE, list_visible_gpus


def select_device() -> torch.device:
    """Return this process's GPU, or the CPU if CUDA_VISIBLE_DEVICES or PyTorch provides none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if (local_rank := int(os.environ.get("LOCAL_RANK", "0"))) >= torch.cuda.device_count():
        raise BweError(
            f"there are more training processes than GPUs (LOCAL_RANK is {local_rank}); "
            "raise --gpu in cmd.sh"
        )
    return torch.device("cuda", local_rank)


def format_device(device: torch.device) -> str:
    """Return a description of `device` for a log, such as `GPU 3 (Tesla V100)`."""
    if device.type == "cpu":
        return "the CPU"
    gpu_id = dict(enumerate(list_visible_gpus())).get(device.index, device.index)
    return f"GPU {gpu_id} ({torch.cuda.get_device_name(device)})"


def require_gpu() -> torch.device:
    """Return the GPU of a job that requested one, after checking that it can run a kernel."""
    device = select_device()
    try:
        if device.type == "cuda" and torch.ones(1, device=device).item():
            return device
        cause = "finds none"
    except RuntimeError as error:
        cause = f"cannot run on it ({str(error).splitlines()[0]})"
    raise BweError(
        f"this job requested a GPU, and PyTorch {torch.__version__} {cause}; choose its build "
        f"with BWE_TORCH (docs/grid.md). For the CPU, set {VISIBLE_DEVICES_VARIABLE}= "
        "on this machine, or write --gpu 0 in cmd.sh for a grid"
    )
