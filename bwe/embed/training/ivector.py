"""EM training of the total-variability matrix on batches of Baum-Welch statistics."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from scipy.linalg import cho_factor, cho_solve, lapack

from bwe.embed.networks.ivector import IVector
from bwe.embed.networks.ubm import Ubm
from bwe.embed.settings import IVectorSettings
from bwe.util.progress import Progress, ignore_progress, track_progress


def train_total_variability(
    ubm: Ubm,
    iterate_batches: Callable[[], Iterable[np.ndarray]],
    settings: IVectorSettings,
    progress: Progress = ignore_progress,
) -> np.ndarray:
    """Return the matrix T, shaped (components, features, dim).

    `iterate_batches` is called once per pass, and yields stacked `compute_baum_welch_stats` arrays.
    """
    rng = np.random.default_rng(settings.seed)
    model = IVector(ubm, 0.02 * rng.standard_normal((*ubm.means.shape, settings.dim), np.float32))
    for _ in track_progress(range(settings.passes), progress):
        model = replace(model, matrix=reestimate_matrix(model, iterate_batches()))
    return model.matrix


def reestimate_matrix(model: IVector, batches: Iterable[np.ndarray]) -> np.ndarray:
    """Run one EM step, then rescale the matrix so that the i-vectors have unit covariance."""
    component_count, _, dim = model.matrix.shape
    pack_indices, unpack_indices = model.packing_indices
    weighted_moments = np.zeros((component_count, len(pack_indices)), np.float32)
    cross_moments = np.zeros_like(model.matrix)
    moment_sum = np.zeros(len(pack_indices))
    clip_count = 0
    for stats in batches:
        precisions, linear_terms, whitened_stats = model.compute_posterior_terms(stats)
        moments = np.empty((len(stats), len(pack_indices)), np.float32)
        for precision, ivector, moment in zip(precisions, linear_terms, moments, strict=True):
            # LAPACK receives the transpose, whose upper triangle is the lower one of `precision`.
            factor = lapack.spotrf(precision.T, overwrite_a=True, clean=False)[0]
            ivector[:] = lapack.spotrs(factor, ivector)[0]
            covariance = lapack.spotri(factor, overwrite_c=True)[0].T
            (covariance + np.outer(ivector, ivector)).take(pack_indices, out=moment)
        weighted_moments += np.ascontiguousarray(stats[..., 0].T) @ moments
        cross_moments += (whitened_stats.T @ linear_terms).reshape(cross_moments.shape)
        moment_sum, clip_count = moment_sum + moments.sum(axis=0), clip_count + len(stats)
    ridge, scale = 1e-3 * np.eye(dim), np.linalg.cholesky(moment_sum[unpack_indices] / clip_count)
    matrix_blocks = (
        cho_solve(cho_factor(w[unpack_indices] + ridge), c.T).T
        for w, c in zip(weighted_moments, cross_moments, strict=True)
    )
    return np.stack([block @ scale for block in matrix_blocks], dtype=np.float32)
