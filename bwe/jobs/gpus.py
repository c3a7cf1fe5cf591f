"""GPU discovery and allocation for jobs, without importing PyTorch."""

import os
import re
import socket
from contextlib import ExitStack
from pathlib import Path

from bwe.errors import BweError

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
DEVICE_DIRECTORY = Path("/dev")
_SGE_GPU_VARIABLE = "SGE_HGR_gpu"
_GPU_REQUEST_PATTERN = re.compile(r"\bgpus?(?:-per-\w+)?[ =:](?:[A-Za-z][\w.-]*:)?(\d+)")


def list_visible_gpus() -> list[str]:
    """Return the GPU ids available to this process. An empty CUDA_VISIBLE_DEVICES hides all."""
    if VISIBLE_DEVICES_VARIABLE in os.environ:
        gpu_ids = (gpu.strip() for gpu in os.environ[VISIBLE_DEVICES_VARIABLE].split(","))
        return [gpu for gpu in gpu_ids if gpu not in ("", "-1", "NoDevFiles")]
    return [str(index) for index, _ in enumerate(DEVICE_DIRECTORY.glob("nvidia[0-9]*"))]


def parse_gpu_count(command: str) -> int:
    """Return the GPU count that a $cmd or submit command requests: `--gpu 1`, `--gres=gpu:1`."""
    return max(map(int, _GPU_REQUEST_PATTERN.findall(command)), default=0)


def allocate_gpus(gpu_count: int, locks: ExitStack) -> list[str]:
    """Return a grid job's GPU ids: those assigned by the scheduler, or `gpu_count` free ones.

    Grid Engine may count a node's GPUs without assigning ids. The job then locks each of its GPUs
    until `locks` closes. A lock is an abstract Unix socket name, which the kernel releases however
    the process exits.
    """
    if not gpu_count:
        return []
    allocation = os.environ.get(_SGE_GPU_VARIABLE, "")
    if allocation and "." not in allocation:  # A count without ids has the form 1.000000.
        return [name.removeprefix("gpu") for name in allocation.split()]
    gpu_ids = list_visible_gpus()
    if VISIBLE_DEVICES_VARIABLE not in os.environ:
        free_gpu_ids = (gpu for gpu in gpu_ids if _try_lock_gpu(gpu, locks))
        gpu_ids = [gpu for _, gpu in zip(range(gpu_count), free_gpu_ids, strict=False)]
    if len(gpu_ids) < gpu_count:
        raise BweError(
            f"this job requested {gpu_count} GPU(s), but {socket.gethostname()} has "
            f"{len(gpu_ids)} available; fix the gpu lines of the grid's conf file, "
            "or set --gpu 0 in cmd.sh"
        )
    return gpu_ids


def _try_lock_gpu(gpu: str, locks: ExitStack) -> bool:
    lock_socket = locks.enter_context(socket.socket(socket.AF_UNIX))
    try:
        lock_socket.bind(f"\0bwe-gpu-{gpu}")
    except OSError:
        return False
    return True
