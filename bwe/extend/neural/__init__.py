"""`neural`: a neural extender that is trained to preserve speaker identity."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bwe.extend.base import Extender
from bwe.extend.pretrained import WEIGHTS_DIRECTORY


class _NeuralExtender(Extender):
    def extend_samples(self, narrowband: np.ndarray, upsampled: np.ndarray) -> np.ndarray:
        from bwe.extend.neural.runtime import extend_with_crossfade, load_model

        return extend_with_crossfade(load_model(*self.list_model_paths()), upsampled)


@dataclass(frozen=True)
class Neural(_NeuralExtender):
    """`neural_model` is a file from `bwe train-extender`; empty selects the bundled weights."""

    neural_model: str = ""

    def list_model_paths(self) -> list[Path]:
        return [Path(self.neural_model or WEIGHTS_DIRECTORY / "neural.safetensors")]


@dataclass(frozen=True)
class NeuralHigh(_NeuralExtender):
    """`neural_high` does not modify the band below 3.4 kHz, and extends more aggressively above."""

    def list_model_paths(self) -> list[Path]:
        return [WEIGHTS_DIRECTORY / "neural_high.safetensors"]
