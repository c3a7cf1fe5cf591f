"""i-vectors (Dehak et al., 2011): a clip's component means are the UBM's plus T·w."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bwe.audio.blocks import concatenate_blocks, split_blocks
from bwe.embed.networks.ubm import Ubm

_BLOCK_FRAMES = 4096


def truncate_cepstra(frames: np.ndarray, order_count: int, max_cepstra: int) -> np.ndarray:
    """Keep the first `max_cepstra` columns of the static features and of each delta order."""
    return concatenate_blocks(
        np.hstack([part[:, :max_cepstra] for part in np.hsplit(block, order_count)])
        for block in split_blocks(frames, _BLOCK_FRAMES)
    )


def compute_baum_welch_stats(ubm: Ubm, frames: np.ndarray) -> np.ndarray:
    """Return the Baum-Welch statistics of `frames`, shaped (components, 1 + features).

    Column 0 is the zeroth-order statistic. The others are the first-order statistics, centred on
    the component means.
    """
    stats = np.zeros((len(ubm.weights), 1 + frames.shape[1]), np.float32)
    for block in split_blocks(frames, _BLOCK_FRAMES):
        stats += ubm.compute_posteriors(block).T @ np.hstack([np.ones_like(block[:, :1]), block])
    stats[:, 1:] -= stats[:, :1] * ubm.means
    return stats


@dataclass(frozen=True)
class IVector:
    """An i-vector extractor.

    `matrix` is the total-variability matrix T, shaped (components, features, dim), in units of
    each component's standard deviation.
    """

    ubm: Ubm
    matrix: np.ndarray
    order_count: int = 1
    """The number of column blocks in a frame: the static features and each delta order."""

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray], order_count: int) -> IVector:
        ubm = Ubm(state["weights"], state["means"], state["variances"])
        return cls(ubm, state["matrix"], order_count)

    @cached_property
    def packing_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Flat indices that pack a symmetric matrix's lower triangle, and indices to unpack it."""
        dim = self.matrix.shape[2]
        rows, columns = np.tril_indices(dim)
        unpack_indices = np.empty((dim, dim), np.intp)
        unpack_indices[rows, columns] = unpack_indices[columns, rows] = np.arange(len(rows))
        return rows * dim + columns, unpack_indices

    @cached_property
    def _packed_gram_matrices(self) -> np.ndarray:
        return np.stack([(block.T @ block).take(self.packing_indices[0]) for block in self.matrix])

    def compute_posterior_terms(
        self, stats: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the terms of the posterior of w, for `stats` (clips, components, 1 + features).

        They are the precision (clips, dim, dim), the precision times the mean (clips, dim), and
        the whitened first-order statistics (clips, components * features).
        """
        whitened_stats = stats[..., 1:] / np.sqrt(self.ubm.variances, dtype=np.float32)
        whitened_stats = whitened_stats.reshape(len(stats), -1)
        packed_precisions = np.ascontiguousarray(stats[..., 0]) @ self._packed_gram_matrices
        precisions = packed_precisions.take(self.packing_indices[1], axis=1)
        precisions += np.eye(self.matrix.shape[2], dtype=np.float32)
        linear_terms = whitened_stats @ self.matrix.reshape(whitened_stats.shape[1], -1)
        return precisions, linear_terms, whitened_stats

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        max_cepstra = self.matrix.shape[1] // self.order_count
        frames = truncate_cepstra(frames, self.order_count, max_cepstra)
        stats = compute_baum_welch_stats(self.ubm, frames)
        precisions, linear_terms, _ = self.compute_posterior_terms(stats[None])
        return np.linalg.solve(precisions[0], linear_terms[0])
