"""Process-wide settings for thread pools, malloc and the garbage collector."""

import atexit
import ctypes
import gc
import os
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def configure_process() -> None:
    """Configure threads and memory. Each entry point calls it before importing NumPy or PyTorch."""
    _configure_thread_pools()
    retain_freed_memory()
    _configure_garbage_collector()


def _configure_thread_pools() -> None:
    """Default to one BLAS thread (or OMP_NUM_THREADS), and to passive waits for PyTorch's threads.

    A pool that spin-waits at a barrier stalls while another process occupies one of its cores.
    Clips are processed in parallel by `map_in_threads` instead.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def retain_freed_memory(max_block_mib: int = 32) -> None:
    """Stop glibc from returning freed blocks of up to `max_block_mib` MiB to the kernel.

    The page faults of reallocating them take as long as feature extraction itself.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_MMAP_THRESHOLD, max_block_mib << 20)
        mallopt(_TRIM_THRESHOLD, max(max_block_mib, 128) << 20)


def _configure_garbage_collector() -> None:
    """Run the cyclic garbage collector less often, and not at all on exit.

    Imports and large tables create many long-lived objects, and each collection traverses them all.
    That takes a fifth of the run time of a short process that imports PyTorch.
    """
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    # PyTorch's optimisers import Triton, which reports each of its uncollected objects as a leak.
    if "triton" not in sys.modules:
        gc.freeze()
