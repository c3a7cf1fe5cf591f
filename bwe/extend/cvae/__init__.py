"""`cvae`: GMM regression from a learned 10-dimensional representation of the low band.

After Bachhav, Todisco and Evans, "Latent representation learning for artificial bandwidth
extension using a conditional variational auto-encoder", ICASSP 2019.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bwe.extend.base import Extender
from bwe.extend.pretrained import WEIGHTS_DIRECTORY


@dataclass(frozen=True)
class Cvae(Extender):
    """`cvae_model` is a file from `bwe train-extender`; empty selects the bundled weights."""

    cvae_model: str = ""

    context_seconds = None  # `high_band` splits the recording into blocks itself.

    def list_model_paths(self) -> list[Path]:
        return [Path(self.cvae_model or WEIGHTS_DIRECTORY / "cvae.safetensors")]

    def high_band(self, narrow: np.ndarray, up: np.ndarray) -> np.ndarray:
        from bwe.extend.cvae.model import load_model

        return load_model(*self.list_model_paths()).synthesise_high_band(narrow)
