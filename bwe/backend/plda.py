"""Two-covariance PLDA (Ioffe, 2006), with Kaldi's file format and scoring."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bwe.backend.scatter import ScatterStatistics, diagonalise_covariances, shrink_covariance
from bwe.data.objects import BINARY_MARKER, encode_array, open_reader
from bwe.util.files import write_atomically

_EM_ITERATION_COUNT = 10


@dataclass(frozen=True)
class Plda:
    """After transform·(x − mean), within-speaker variance is 1 and between-speaker is `psi`."""

    mean: np.ndarray
    transform: np.ndarray
    psi: np.ndarray

    @classmethod
    def fit(cls, scatter: ScatterStatistics, shrinkage: float = 0) -> Plda:
        """Estimate both covariances by EM, then apply `shrinkage` to them."""
        counts, mean = scatter.counts[:, None], scatter.means.mean(axis=0)
        within = between = np.eye(len(mean))
        for _ in range(_EM_ITERATION_COUNT):
            transform, psi = diagonalise_covariances(shrink_covariance(within, 0), between)
            inverse = np.linalg.inv(transform)
            observed_means = (scatter.means - mean) @ transform.T
            posterior_variance = psi / (1 + counts * psi)
            posterior_means = observed_means * counts * posterior_variance
            residuals = observed_means - posterior_means
            mean_scatter = posterior_means.T @ posterior_means + np.diag(posterior_variance.sum(0))
            between = inverse @ mean_scatter @ inverse.T / len(counts)
            residual_scatter = (residuals * counts).T @ residuals
            residual_scatter += np.diag((counts * posterior_variance).sum(0))
            within = (scatter.within_sum + inverse @ residual_scatter @ inverse.T) / counts.sum()
        covariances = (shrink_covariance(covariance, shrinkage) for covariance in (within, between))
        return cls(mean, *diagonalise_covariances(*covariances))

    def compute_covariances(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the within-speaker and between-speaker covariances, each shaped (dim, dim)."""
        inverse = np.linalg.inv(self.transform)
        return inverse @ inverse.T, (inverse * self.psi) @ inverse.T

    def compute_factors(
        self, enrol: np.ndarray, counts: np.ndarray, test: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return E and T such that E[i]·T[j] is the log likelihood ratio of that trial.

        Row i of `enrol` is the mean of `counts[i]` clips. The ratio is
        log N(t; n·psi·e / (n·psi + 1), 1 + psi / (n·psi + 1)) − log N(t; 0, 1 + psi).
        """
        n, psi = counts[:, None], self.psi
        e, t = self._project_embeddings(enrol, n), self._project_embeddings(test, 1)
        mean, variance = n * psi * e / (n * psi + 1), 1 + psi / (n * psi + 1)
        constant = (np.log((1 + psi) / variance) - mean**2 / variance).sum(1, keepdims=True) / 2
        quadratic_weights, squares = (1 / (1 + psi) - 1 / variance) / 2, t**2
        if (counts == counts[0]).all():  # The quadratic term is then a scalar per test row.
            quadratic_weights, squares = np.ones_like(constant), squares @ quadratic_weights[:1].T
        return (
            np.hstack([mean / variance, quadratic_weights, constant]),
            np.hstack([t, squares, np.ones((len(t), 1))]),
        )

    def _project_embeddings(self, embeddings: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
        """Apply `transform`, and scale to the expected length under the model."""
        u = (embeddings - self.mean) @ self.transform.T
        mean_square = (u**2 / (self.psi + 1 / counts)).mean(axis=1, keepdims=True)
        return u / np.sqrt(np.maximum(mean_square, 1e-30))

    def write(self, path: Path) -> None:
        payload = b"".join(encode_array(array) for array in (self.mean, self.transform, self.psi))
        with write_atomically(path) as temp_path:
            temp_path.write_bytes(BINARY_MARKER + b"<Plda> " + payload + b"</Plda> ")

    @classmethod
    def read(cls, path: Path) -> Plda:
        with open_reader(path) as reader:
            reader.expect_token("<Plda>")
            mean, transform, psi = reader.read_array(), reader.read_array(), reader.read_array()
            has_valid_shapes = (
                mean.ndim == 1 and transform.shape == mean.shape * 2 and psi.shape == mean.shape
            )
            if not (has_valid_shapes and (psi >= 0).all()):
                raise reader.create_format_error()
        return cls(mean, transform, psi)
