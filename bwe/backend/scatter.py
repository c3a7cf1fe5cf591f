"""Scatter statistics for fitting LDA and PLDA."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_BLOCK_ROWS = 2000


@dataclass(frozen=True)
class ScatterStatistics:
    """The clip count and mean of each speaker, and the within-speaker scatter matrix."""

    counts: np.ndarray
    means: np.ndarray
    within_sum: np.ndarray

    @classmethod
    def from_embeddings(cls, embeddings: np.ndarray, labels: np.ndarray) -> ScatterStatistics:
        """Accumulate `embeddings`, shaped (clips, dim). `labels` are contiguous indices from 0.

        Blocks of complete speakers are multiplied in the input dtype, and summed in float64.
        """
        counts = np.bincount(labels)
        order = np.argsort(labels, kind="stable")
        dim = embeddings.shape[1]
        ends = np.cumsum(counts)
        starts, means, within = ends - counts, np.empty((len(counts), dim)), np.zeros((dim, dim))
        block_boundaries = np.flatnonzero(np.diff(starts // _BLOCK_ROWS)) + 1
        for speakers in np.split(range(len(counts)), block_boundaries):
            block_start = starts[speakers[0]]
            block = embeddings[order[block_start : ends[speakers[-1]]]]
            for speaker in speakers:
                rows = block[starts[speaker] - block_start : ends[speaker] - block_start]
                means[speaker] = mean = np.einsum("ij->j", rows) / len(rows)
                rows -= mean
            within += block.T @ block
        # Diagonal loading: rounding could make a zero eigenvalue negative.
        within += np.eye(dim) * 10 * np.finfo(embeddings.dtype).eps * np.trace(within) / dim
        return cls(counts, means, within)


def index_speakers(speakers: Sequence[str]) -> tuple[dict[str, int], np.ndarray]:
    """Return a map from speaker name to index, and the speaker index of each clip."""
    indices = {name: index for index, name in enumerate(dict.fromkeys(speakers))}
    return indices, np.fromiter(map(indices.__getitem__, speakers), int, len(speakers))


def shrink_covariance(covariance: np.ndarray, shrinkage: float) -> np.ndarray:
    """Interpolate by `shrinkage` (0 to 1) towards the isotropic covariance of equal trace."""
    shrinkage = max(shrinkage, 1e-9)  # A constant dimension then needs no special case.
    isotropic = np.eye(len(covariance)) * max(np.trace(covariance) / len(covariance), 1e-12)
    return (1 - shrinkage) * covariance + shrinkage * isotropic


def diagonalise_covariances(
    within: np.ndarray, between: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return T and psi, with T·within·Tᵀ = I and T·between·Tᵀ = diag(psi). psi is descending."""
    whitening = np.linalg.inv(np.linalg.cholesky(within))
    eigenvalues, eigenvectors = np.linalg.eigh(whitening @ between @ whitening.T)
    return eigenvectors[:, ::-1].T @ whitening, np.maximum(eigenvalues[::-1], 0)
