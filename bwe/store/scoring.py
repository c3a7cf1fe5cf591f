"""Scoring the parties of a call against many enrolled speakers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bwe.backend.scorer import Scorer, compute_cohort_statistics
from bwe.backend.transforms import normalise_length
from bwe.diarisation.parties import Party

_SAME_SPEAKER_SCORE = 3.5  # Standard deviations above the mean non-target score.
_PRIOR_COHORT_SIZE = 100  # With this many speakers, a cohort's statistics get half of the weight.
_PRIOR_MEAN_COUNT, _PRIOR_STATISTICS_COUNT = 2, 0.5  # For a bandwidth with few speakers.
_MAX_ENROLMENT_WEIGHT = 50  # The enrolled speakers weigh as at most this many callers in a mean.


class Speakers(NamedTuple):
    """`embeddings` is shaped (speakers, dim). A row may average recordings of both bandwidths."""

    embeddings: np.ndarray
    narrowband_fractions: np.ndarray

    @classmethod
    def from_embeddings(
        cls, embeddings: ArrayLike, is_narrowband: ArrayLike, calibrated_scorer: Scorer | None
    ) -> Speakers:
        """Rows are length-normalised for a calibration, unless `calibrated_scorer` has a PLDA.

        `calibrated_scorer` is None for uncalibrated scores.
        """
        rows = np.asarray(embeddings)
        if calibrated_scorer and not calibrated_scorer.plda:
            rows = normalise_length(rows)
        return cls(rows, np.asarray(is_narrowband, float))

    @classmethod
    def from_parties(cls, parties: Sequence[Party], calibrated_scorer: Scorer | None) -> Speakers:
        embeddings = [party.embedding for party in parties]
        is_narrowband = [party.is_narrowband for party in parties]
        return cls.from_embeddings(embeddings, is_narrowband, calibrated_scorer)

    @property
    def band_weights(self) -> np.ndarray:
        """The wideband and the narrowband fraction of each row, shaped (speakers, 2)."""
        return np.column_stack([1 - self.narrowband_fractions, self.narrowband_fractions])

    def select(self, rows: np.ndarray | Sequence[int]) -> Speakers:
        return Speakers(self.embeddings[rows], self.narrowband_fractions[rows])

    def average_by_label(self, labels: np.ndarray) -> Speakers:
        """Return the mean of each label's rows. `labels` count from 0, with no gaps."""
        counts = np.bincount(labels)
        if len(counts) == len(labels):
            return self.select(np.argsort(labels))
        rows = self.embeddings[np.argsort(labels, kind="stable")]
        sums = np.add.reduceat(rows, counts.cumsum() - counts)
        fractions = np.bincount(labels, self.narrowband_fractions) / counts
        return Speakers(sums / counts[:, None].astype(sums.dtype), fractions)


def concatenate_speakers(*groups: Speakers) -> Speakers:
    return Speakers(*map(np.concatenate, zip(*groups, strict=True)))


class TrialSide(NamedTuple):
    """Speakers as one side of a trial. See `Scorer.compute_factors` and `compute_scores`."""

    factors: np.ndarray
    band_statistics: np.ndarray
    cohort_statistics: np.ndarray


@dataclass(frozen=True)
class CallScorer:
    """A system's scorer, and what a calibration adds. Without one, scores are unchanged.

    Calibrated scores are in standard deviations above the mean non-target score.
    """

    scorer: Scorer
    band_means: np.ndarray | None = None
    """The mean wideband and narrowband embedding, shaped (2, dim)."""
    cohort: Speakers | None = None
    """One row for each speaker of the calibration calls."""
    band_statistics: np.ndarray | None = None
    """The mean and deviation of the cohort scores of each bandwidth, shaped (2, 2)."""
    agents: Speakers | None = None
    """The speakers who take part in many of the calibration calls."""

    @classmethod
    def fit(cls, scorer: Scorer, cohort: Speakers, enrolled: Speakers) -> CallScorer:
        """Estimate each bandwidth's mean and score distribution, from both groups."""
        speakers = concatenate_speakers(cohort, enrolled)
        weights = speakers.band_weights
        enrolled_count = max(len(enrolled.embeddings), _MAX_ENROLMENT_WEIGHT)
        weights[len(cohort.embeddings) :] *= _MAX_ENROLMENT_WEIGHT / enrolled_count
        totals = weights.sum(axis=0)[:, None]
        prior = _PRIOR_MEAN_COUNT * cohort.embeddings.mean(axis=0)
        means = (weights.T @ speakers.embeddings + prior) / (totals + _PRIOR_MEAN_COUNT)
        centred = cls(scorer, means, cohort)
        statistics = centred._compute_statistics(centred.compute_factors(speakers)[0]).T
        pooled = weights.T @ statistics + _PRIOR_STATISTICS_COUNT * statistics.mean(axis=0)
        return replace(centred, band_statistics=pooled / (totals + _PRIOR_STATISTICS_COUNT))

    def compute_factors(self, speakers: Speakers) -> tuple[np.ndarray, np.ndarray]:
        """Return the factors of `speakers` as enrolments and as tests, in float32."""
        mean = self.scorer.mean
        if self.band_means is not None:
            mean = np.matmul(speakers.band_weights, self.band_means, dtype=np.float32)
        return self.scorer.compute_symmetric_factors(speakers.embeddings, mean.astype(np.float32))

    @cached_property
    def _cohort_factors(self) -> np.ndarray | None:
        if self.cohort:
            return self.compute_factors(self.cohort)[1]
        cohorts = self.scorer.cohorts
        return cohorts and self.scorer.compute_symmetric_factors(cohorts[1], self.scorer.mean)[1]

    def _compute_statistics(self, factors: np.ndarray) -> np.ndarray:
        """A calibration's cohort may contain the speaker, so its best match is excluded."""
        if self._cohort_factors is None:
            return np.array([[0], [1]], np.float32).repeat(len(factors), axis=1)
        if not self.cohort:
            return self.scorer.compute_snorm_statistics(factors, self._cohort_factors)
        return compute_cohort_statistics(factors, self._cohort_factors, slice(-1))

    def prepare_side(self, speakers: Speakers, *, as_test: bool = False) -> TrialSide:
        """Precompute the terms that depend on only one side of the trials."""
        factors = self.compute_factors(speakers)
        statistics = self._compute_statistics(factors[0])
        band = np.array([[0.0], [1.0]])
        if self.cohort and self.band_statistics is not None:
            band = (speakers.band_weights @ self.band_statistics).T
            size = len(self.cohort.embeddings)
            weight = size / (size + _PRIOR_COHORT_SIZE)
            statistics = weight * (statistics - band) / band[1] + [[0], [1]]
        return TrialSide(factors[as_test], band, statistics)


def compute_scores(enrolled: TrialSide, tests: TrialSide) -> np.ndarray:
    """Return S-normalised scores, shaped (tests, enrolled).

    Raw scores are first standardised for the enrolment's bandwidth, and the cohort statistics of
    both sides are in those units.
    """
    band_mean, band_deviation = enrolled.band_statistics
    products = np.array([enrolled.factors @ factors for factors in tests.factors])
    scores = (products - band_mean) / band_deviation
    sides = enrolled.cohort_statistics[:, None], tests.cohort_statistics[..., None]
    by_enrolment, by_test = ((scores - mean) / deviation for mean, deviation in sides)
    return (by_enrolment + by_test) / 2


class Gallery:
    """Enrolled speakers, ready to be scored against any number of calls."""

    def __init__(self, scorer: CallScorer, speakers: Speakers) -> None:
        self._scorer, self._enrolled = scorer, scorer.prepare_side(speakers)
        if scorer.agents:
            self._agents = scorer.prepare_side(scorer.agents)
            as_tests = scorer.prepare_side(scorer.agents, as_test=True)
            self._is_not_agent = compute_scores(self._enrolled, as_tests) < _SAME_SPEAKER_SCORE

    def score(self, parties: Speakers) -> np.ndarray:
        """Return scores shaped (parties, enrolled speakers).

        An agent who resembles a speaker would be accepted in every call. So a party that is one
        of the agents scores lower against each speaker who is not that agent.
        """
        tests = self._scorer.prepare_side(parties, as_test=True)
        scores = compute_scores(self._enrolled, tests)
        if self._scorer.agents:
            agent_scores = compute_scores(self._agents, tests)
            is_agent = agent_scores.max(axis=1, keepdims=True) >= _SAME_SPEAKER_SCORE
            is_other = is_agent & self._is_not_agent[agent_scores.argmax(axis=1)]
            scores -= _SAME_SPEAKER_SCORE * is_other
        return scores
