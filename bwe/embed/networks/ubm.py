"""The universal background model: a Gaussian mixture with diagonal covariances."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bwe.audio.blocks import split_blocks
from bwe.util.progress import Progress, ignore_progress, track_progress

_BLOCK_FRAMES = 1024  # Small enough for a block to fit in the CPU cache.
_VARIANCE_FLOOR = 1e-3
_MIN_OCCUPANCY = 10


@dataclass(frozen=True)
class Ubm:
    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {"weights": self.weights, "means": self.means, "variances": self.variances}

    @cached_property
    def _log_density_weights(self) -> np.ndarray:
        """The weights that map `_expand_quadratic(frames)` to unnormalised log posteriors."""
        precisions = 1 / self.variances
        log_normalisers = (np.log(self.variances) + self.means**2 * precisions).sum(1) / 2
        constant, linear = np.log(self.weights) - log_normalisers, self.means * precisions
        return np.vstack([constant, linear.T, -precisions.T / 2], dtype=np.float32)

    def compute_posteriors(self, frames: np.ndarray) -> np.ndarray:
        """Return the component posteriors of `frames`, shaped (frames, components)."""
        posteriors = _expand_quadratic(frames) @ self._log_density_weights
        posteriors -= posteriors.max(axis=1, keepdims=True)
        # The floor avoids denormal numbers, which are slow.
        np.exp(np.maximum(posteriors, -30, out=posteriors), out=posteriors)
        posteriors *= 1 / np.einsum("ij->i", posteriors)[:, None]
        return posteriors

    def run_em_step(self, frames: np.ndarray) -> Ubm:
        """Return the updated UBM. Below `_MIN_OCCUPANCY`, only a component's weight changes."""
        stats = np.zeros(self._log_density_weights.T.shape)
        for block in split_blocks(frames, _BLOCK_FRAMES):
            stats += self.compute_posteriors(block).T @ _expand_quadratic(block)
        occupancies = stats[:, :1]
        means, mean_squares = np.hsplit(stats[:, 1:] / occupancies, 2)
        variances = np.maximum(mean_squares - means**2, _VARIANCE_FLOOR)
        has_enough_frames = occupancies >= _MIN_OCCUPANCY
        return Ubm(
            occupancies[:, 0] / occupancies.sum(),
            np.where(has_enough_frames, means, self.means),
            np.where(has_enough_frames, variances, self.variances),
        )

    @classmethod
    def fit(
        cls,
        frames: np.ndarray,
        component_count: int,
        iteration_count: int,
        progress: Progress = ignore_progress,
    ) -> Ubm:
        """Train by EM on shuffled `frames`, shaped (frames, features).

        The first `component_count` frames initialise the means. Early iterations use a subset.
        """
        variances = np.tile(frames.var(axis=0) + _VARIANCE_FLOOR, (component_count, 1))
        weights = np.full(component_count, 1 / component_count)
        ubm = cls(weights, frames[:component_count], variances)
        for iteration in track_progress(range(1, iteration_count + 1), progress):
            frame_count = max(len(frames) * iteration // iteration_count, 100 * component_count)
            ubm = ubm.run_em_step(frames[:frame_count])
        return ubm


def _expand_quadratic(frames: np.ndarray) -> np.ndarray:
    return np.hstack([np.ones_like(frames[:, :1]), frames, frames * frames])
