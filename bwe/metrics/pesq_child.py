"""Wideband PESQ in a child process, because its C code can crash the interpreter."""

import atexit
import math
import struct
import subprocess
import sys
from contextlib import suppress
from functools import cache

import numpy as np


@cache
def _start_child_process() -> subprocess.Popen[bytes]:
    process = subprocess.Popen([sys.executable, "-P", __file__], stdin=-1, stdout=-1)
    atexit.register(process.kill)
    return process


def compute_segment_pesq(reference: np.ndarray, degraded: np.ndarray) -> float:
    """Return the PESQ of a few seconds at 16 kHz, or NaN for too little speech or a crash."""
    process = _start_child_process()
    assert process.stdin
    assert process.stdout
    with suppress(BrokenPipeError):
        process.stdin.write(struct.pack("<q", len(reference)))
        process.stdin.write(np.stack([reference, degraded], dtype=np.float32).tobytes())
        process.stdin.flush()
    if response := process.stdout.readline():
        return float(response)
    _start_child_process.cache_clear()
    return math.nan


def _serve_requests() -> None:
    import signal

    from pesq import PesqError, pesq

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while header := sys.stdin.buffer.read(8):
        pair = np.frombuffer(sys.stdin.buffer.read(8 * struct.unpack("<q", header)[0]), np.float32)
        try:
            score = pesq(16000, *pair.reshape(2, -1), "wb")
        except PesqError, ValueError:
            score = math.nan
        print(score, flush=True)


if __name__ == "__main__":
    _serve_requests()
