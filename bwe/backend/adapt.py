"""Adaptation of a back end to new recording conditions, from a small set of embeddings."""

from collections.abc import Sequence

import numpy as np

from bwe.backend.plda import Plda
from bwe.backend.scatter import ScatterStatistics, diagonalise_covariances, index_speakers
from bwe.backend.transforms import apply_lda

# At these clip and speaker counts, the adaptation data has the same weight as the training data.
_PRIOR_CLIPS, _PRIOR_SPEAKERS = 5000, 500
_WITHIN_SCALE, _BETWEEN_SCALE = 0.3, 0.7  # The defaults of ivector-adapt-plda.


def adapt_plda(plda: Plda, embeddings: np.ndarray) -> Plda:
    """Adapt `plda` to unlabelled `embeddings`, shaped (clips, dim), as ivector-adapt-plda does.

    Variance in excess of the model's is added to the within-speaker and between-speaker
    covariances, multiplied by `_WITHIN_SCALE` and `_BETWEEN_SCALE`.
    """
    # Offsets are taken from the model's mean, so that a mean shift counts as variance.
    mean, offsets = embeddings.mean(axis=0), embeddings - plda.mean
    whitening = plda.transform / np.sqrt(1 + plda.psi)[:, None]
    covariance = offsets.T @ offsets / len(offsets)
    eigenvalues, eigenvectors = np.linalg.eigh(whitening @ covariance @ whitening.T)
    basis = np.linalg.solve(whitening, eigenvectors)
    excess_covariance = (basis * np.maximum(eigenvalues - 1, 0)) @ basis.T
    old_within, old_between = plda.compute_covariances()
    within = old_within + _WITHIN_SCALE * excess_covariance
    between = old_between + _BETWEEN_SCALE * excess_covariance
    return Plda(mean, *diagonalise_covariances(within, between))


def adapt_lda_and_plda(
    lda: np.ndarray,
    plda: Plda,
    centred_embeddings: np.ndarray,
    speakers: Sequence[str],
    adapts_plda: bool,
) -> tuple[np.ndarray, Plda]:
    """Adapt `lda` and `plda` to embeddings that are centred on the mean of their condition.

    Scoring must use the same means. Speakers recorded in two conditions provide the variability
    between conditions. If `speakers` is empty or no speaker has two clips, the models are returned
    unchanged, except that `adapts_plda` applies the unsupervised `adapt_plda`.
    """
    speaker_indices, labels = index_speakers(speakers)
    speaker_count = len(speaker_indices)
    if not (within_dof := len(labels) - speaker_count):
        return lda, adapt_plda(plda, apply_lda(centred_embeddings, lda)) if adapts_plda else plda
    weight, dim = within_dof / (within_dof + _PRIOR_CLIPS), len(lda)
    projected_embeddings = centred_embeddings @ lda[:, :-1].T
    within_sum = ScatterStatistics.from_embeddings(projected_embeddings, labels).within_sum
    trace = max(np.trace(within_sum), 1e-30)
    interpolated = (1 - weight) * np.eye(dim) + weight * within_sum * dim / trace
    whitening = np.linalg.inv(np.linalg.cholesky(interpolated))
    # Map the old covariances to the new LDA space. Length normalisation restores their total trace.
    old_covariances = plda.compute_covariances()
    within, between = (whitening @ covariance @ whitening.T for covariance in old_covariances)
    scale = np.trace(np.add(*old_covariances)) / np.trace(within + between)
    lda = whitening @ lda
    scatter = ScatterStatistics.from_embeddings(apply_lda(centred_embeddings, lda), labels)
    within = (1 - weight) * scale * within + weight * scatter.within_sum / within_dof
    centred_means = scatter.means - scatter.means.mean(axis=0)
    between_sum = _PRIOR_SPEAKERS * scale * between + centred_means.T @ centred_means
    between = between_sum / (_PRIOR_SPEAKERS + speaker_count - 1)
    return lda, Plda(np.zeros(dim), *diagonalise_covariances(within, between))
