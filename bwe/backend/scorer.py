"""Scoring: centring, a chain of transforms, cosine or PLDA, and optional S-norm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bwe.backend.adapt import adapt_lda_and_plda
from bwe.backend.plda import Plda
from bwe.backend.transforms import (
    AffineTransform,
    EmbeddingTransform,
    normalise_for_plda,
    normalise_length,
)
from bwe.errors import BweError

SCORER_LABELS = {
    "plda": "PLDA",
    "cosine": "plain cosine",
    "adapted": "the cosine that `bwe adapt` fitted",
}
DEFAULT_COHORT_TOP_COUNT = 300
_COHORT_BLOCK_ROWS = 1000
_BLOCK_SCORE_COUNT = 1 << 22
type SidePair = tuple[np.ndarray, np.ndarray]
"""One array for the enrolment side and one for the test side."""


class EmbeddingSample(NamedTuple):
    """Embeddings from one condition, shaped (clips, dim). `speakers` is empty if unlabelled."""

    embeddings: np.ndarray
    speakers: Sequence[str] = ()


@dataclass(frozen=True)
class Scorer:
    """Subtracts a mean and applies `transforms`, then scores by `plda` or else by cosine."""

    mean: np.ndarray
    transforms: tuple[EmbeddingTransform, ...] = ()
    plda: Plda | None = None
    means: SidePair | None = None
    """Replaces `mean` on each side."""
    cohorts: SidePair | None = None
    cohort_top_count: int = DEFAULT_COHORT_TOP_COUNT
    adapts_plda: bool = False
    """Whether unsupervised adaptation also updates the PLDA covariances, as Kaldi's does."""
    snorm_scale: float = 1
    snorm_offset: float = 0
    """S-normalised scores are multiplied by `snorm_scale`, and then `snorm_offset` is added."""

    @classmethod
    def create_cosine(cls, dim: int) -> Scorer:
        """Return a cosine scorer with a zero mean and no transforms."""
        return cls(np.zeros(dim))

    @classmethod
    def from_plda(cls, mean: np.ndarray, lda: np.ndarray, plda: Plda) -> Scorer:
        return cls(mean, (AffineTransform(lda), normalise_for_plda), plda)

    @property
    def scorer_type(self) -> str:
        """A key of `SCORER_LABELS`."""
        return "plda" if self.plda else "adapted" if self.transforms else "cosine"

    @property
    def lda(self) -> np.ndarray:
        """The `AffineTransform` matrix that precedes `plda`. For cosine it is the identity."""
        if self.plda and isinstance(first_transform := self.transforms[0], AffineTransform):
            return first_transform.matrix
        return np.eye(len(self.mean), len(self.mean) + 1)

    def require_dim(self, dim: int, location: Path) -> None:
        if dim != len(self.mean):
            raise BweError(
                f"{location}: gives embeddings of dimension {dim}, but the back end expects "
                f"{len(self.mean)}; use the back end that was trained for this extractor"
            )

    def to_cosine(self) -> Scorer:
        """Return a cosine scorer. A PLDA scorer keeps its centring; an adapted scorer does not."""
        if self.scorer_type == "adapted":
            return self.create_cosine(len(self.mean))
        return replace(self, transforms=(), plda=None)

    def recentre_on_samples(
        self, enrol: EmbeddingSample | None, test: EmbeddingSample | None
    ) -> Scorer:
        """Centre each side on the mean of its sample. A side with None keeps the training mean."""
        enrol_mean, test_mean = (
            sample.embeddings.mean(axis=0, dtype=float) if sample else self.mean
            for sample in (enrol, test)
        )
        return replace(self, means=(enrol_mean, test_mean))

    def adapt_to_samples(
        self, enrol: EmbeddingSample | None, test: EmbeddingSample | None
    ) -> Scorer:
        """Adapt the mean, LDA and PLDA. If both sides share a condition, pass one sample twice."""
        scorer = self.recentre_on_samples(enrol, test)
        if not self.plda:
            return scorer
        samples = [sample for sample in ((enrol,) if enrol is test else (enrol, test)) if sample]
        centred_embeddings = np.vstack(
            [sample.embeddings - sample.embeddings.mean(axis=0, dtype=float) for sample in samples]
        )
        is_labelled = all(len(sample.speakers) for sample in samples)
        speakers = [name for sample in samples for name in sample.speakers] if is_labelled else []
        lda, plda = adapt_lda_and_plda(
            self.lda, self.plda, centred_embeddings, speakers, self.adapts_plda
        )
        return replace(scorer, transforms=(AffineTransform(lda), *self.transforms[1:]), plda=plda)

    def add_snorm(
        self,
        enrol_cohort: np.ndarray,
        test_cohort: np.ndarray,
        top_count: int = DEFAULT_COHORT_TOP_COUNT,
    ) -> Scorer:
        """Return a copy with S-norm over the `top_count` highest cohort scores; 0 uses all."""
        if min(len(enrol_cohort), len(test_cohort), top_count or 2) < 2:
            raise BweError("S-norm needs at least two cohort clips; provide more")
        cohorts = enrol_cohort, test_cohort
        return replace(
            self, cohorts=cohorts, cohort_top_count=top_count, snorm_scale=1, snorm_offset=0
        )

    def compute_snorm_statistics(self, factors: np.ndarray, cohort: np.ndarray) -> np.ndarray:
        """Return the value to subtract from each row's scores, and the divisor, shaped (2, rows).

        They include `snorm_scale` and `snorm_offset`.
        """
        ranks = slice(-self.cohort_top_count, None)
        mean, deviation = compute_cohort_statistics(factors, cohort, ranks)
        divisor = deviation / self.snorm_scale
        return np.array([mean - self.snorm_offset * divisor, divisor])

    def apply_transforms(self, embeddings: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Subtract `mean`, shaped (dim,) or like `embeddings`, and apply `transforms`."""
        output = embeddings - mean
        for transform in self.transforms:
            output = transform(output)
        return output

    def compute_factors(
        self,
        enrol: np.ndarray,
        test: np.ndarray,
        counts: np.ndarray | None = None,
        means: SidePair | None = None,
    ) -> SidePair:
        """Return E and T such that E[i]·T[j] is the score of that pair, before S-norm."""
        enrol_mean, test_mean = means or self._side_means
        enrol = self.apply_transforms(enrol, enrol_mean)
        test = self.apply_transforms(test, test_mean)
        if not self.plda:
            return normalise_length(enrol), normalise_length(test)
        counts = np.ones(len(enrol)) if counts is None else counts
        return self.plda.compute_factors(enrol, counts, test)

    def compute_symmetric_factors(self, embeddings: np.ndarray, mean: np.ndarray) -> SidePair:
        """Return float32 `compute_factors` of one set on both sides, with counts of 1."""
        output = self.apply_transforms(embeddings, mean)
        if not self.plda:
            return (factors := normalise_length(output).astype(np.float32)), factors
        enrol, test = self.plda.compute_factors(output, np.ones(len(output)), output)
        return enrol.astype(np.float32), test.astype(np.float32)

    def __call__(
        self,
        enrol: np.ndarray,
        test: np.ndarray,
        pairs: SidePair,
        counts: np.ndarray | None = None,
        means: SidePair | None = None,
    ) -> np.ndarray:
        """Score row `pairs[0][k]` of `enrol` against row `pairs[1][k]` of `test`, for each k.

        `counts` is the number of clips averaged into each enrolment. `means` holds one mean per
        embedding for re-centring, shaped like `enrol` and `test`.
        """
        scores = _multiply_pairs(*self.compute_factors(enrol, test, counts, means), *pairs)
        if not self.cohorts:
            return scores
        enrol_means, test_means = means or self._side_means
        enrol_cohort, test_cohort = self.cohorts
        enrol_factors = self.compute_factors(
            enrol, test_cohort, counts, (enrol_means, self._side_means[1])
        )
        test_factors = self.compute_factors(
            enrol_cohort, test, means=(self._side_means[0], test_means)
        )
        statistics = (
            self.compute_snorm_statistics(*enrol_factors)[:, pairs[0]],
            self.compute_snorm_statistics(*test_factors[::-1])[:, pairs[1]],
        )
        return np.mean([(scores - mean) / deviation for mean, deviation in statistics], axis=0)

    @property
    def _side_means(self) -> SidePair:
        return self.means or (self.mean, self.mean)


def compute_cohort_statistics(factors: np.ndarray, cohort: np.ndarray, ranks: slice) -> np.ndarray:
    """Return the mean and standard deviation of each row's sorted cohort scores at `ranks`.

    The result is shaped (2, rows).
    """
    blocks = []
    for start in range(0, len(factors), _COHORT_BLOCK_ROWS):
        scores = np.sort(factors[start : start + _COHORT_BLOCK_ROWS] @ cohort.T)[:, ranks]
        blocks.append([scores.mean(axis=1), np.maximum(scores.std(axis=1), 1e-9)])
    return np.hstack(blocks)


def compute_cosines(
    a: np.ndarray, b: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return the cosine of a[rows[k]] and b[columns[k]], for each k."""
    return _multiply_pairs(normalise_length(a), normalise_length(b), rows, columns)


def _multiply_pairs(
    a: np.ndarray, b: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return a[rows[k]]·b[columns[k]]: by matrix products, unless the trials are sparse."""
    products = np.empty(len(rows))
    if len(a) * len(b) <= 30 * len(rows):
        block_rows = max(_BLOCK_SCORE_COUNT // len(b), 1)
        for row_start in range(0, len(a), block_rows):
            indices = np.flatnonzero((row_start <= rows) & (rows < row_start + block_rows))
            block_scores = a[row_start : row_start + block_rows] @ b.T
            products[indices] = block_scores[rows[indices] - row_start, columns[indices]]
    else:
        for start in range(0, len(rows), 1024):
            block = slice(start, start + 1024)
            products[block] = np.vecdot(a[rows[block]], b[columns[block]])
    return products
