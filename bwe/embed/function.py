"""An extractor that wraps a Python callable from waveform to embedding."""

import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bwe.audio import WIDEBAND_RATE
from bwe.embed.extractor import WaveformExtractor

type EmbeddingFunction = Callable[[np.ndarray], Any]
"""Takes float32 samples in ±1, and returns one embedding as an array-like."""


class FunctionExtractor(WaveformExtractor):
    """Wraps `function`. A lock serialises the calls, so it need not be thread-safe."""

    def __init__(self, function: EmbeddingFunction, rate: int = WIDEBAND_RATE) -> None:
        super().__init__(Path(getattr(function, "__qualname__", type(function).__qualname__)))
        self._function, self._lock, self.rate = function, threading.Lock(), rate

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionExtractor, (self._function, self.rate), {"all_frames": self.all_frames}

    def vector(self, frames: np.ndarray) -> np.ndarray:
        with self._lock:
            return np.asarray(self._function(frames)).astype(np.float32)

    @cached_property
    def identity(self) -> str:
        return f"{self.path} at {id(self._function):x}"

    def list_files(self) -> list[Path]:
        return []
