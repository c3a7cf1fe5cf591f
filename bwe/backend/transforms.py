"""Transforms of centred embeddings, shaped (embeddings, dim). A `Scorer` applies a chain."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

type EmbeddingTransform = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class AffineTransform:
    """`matrix` is shaped (output dim, input dim + 1): as in Kaldi, its last column is an offset."""

    matrix: np.ndarray

    @classmethod
    def from_linear(cls, weights: np.ndarray) -> AffineTransform:
        """Return the transform x @ `weights`."""
        return cls(np.pad(weights.T, ((0, 0), (0, 1))))

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        output = embeddings @ np.ascontiguousarray(self.matrix[:, :-1].T)
        output += self.matrix[:, -1]
        return output


def normalise_length(embeddings: np.ndarray, length: float = 1) -> np.ndarray:
    """Scale each embedding to the L2 norm `length`. A zero embedding stays zero."""
    norms = np.sqrt(np.maximum(np.vecdot(embeddings, embeddings), 1e-30))
    return embeddings * (length / norms)[..., None]


def normalise_for_plda(embeddings: np.ndarray) -> np.ndarray:
    """Scale each embedding to the norm √dim, as Kaldi's ivector-normalize-length does."""
    return normalise_length(embeddings, embeddings.shape[1] ** 0.5)


def apply_lda(centred_embeddings: np.ndarray, lda: np.ndarray) -> np.ndarray:
    """Apply the transforms that precede a PLDA."""
    return normalise_for_plda(AffineTransform(lda)(centred_embeddings))
