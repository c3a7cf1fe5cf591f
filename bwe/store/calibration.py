"""Centring, a cohort and thresholds, from unlabelled calls."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from bwe.backend.scorer import Scorer
from bwe.errors import BweError
from bwe.metrics.detection import REPLICATE_COUNT, compute_interval
from bwe.store.scoring import CallScorer, Gallery, Speakers, concatenate_speakers
from bwe.store.tail import Tail, compute_tail_terms
from bwe.util.sampling import subsample_evenly

MAX_CALLS = 2000
MIN_RATE, MAX_RATE = 0.001, 10
_MIN_SPEAKERS = 9
_MAX_COHORT_SIZE, _MAX_ENROLLED = 1000, 1000
_MIN_ENROLLED = 30  # With fewer enrolled speakers, the callers are also used as enrolments.
_SAME_SPEAKER_DEVIATIONS = 3
_NONTARGET_QUANTILES = (0.1, 0.45), *[(0.25, 0.75)] * 3  # At first, half may be targets.
_AGENT_MIN_CALLS, _AGENT_MIN_FRACTION = 8, 0.05
_FOLD_COUNT = 20  # Callers are held out, since a mean fits its own speakers better than new ones.
_TAIL_MASS_FACTOR = 5  # The tail is fitted to this many times the scores that will pass.
_TAIL_UNCERTAINTY = 1.3
_MIN_BAND_FRACTION = 0.2


class CalibrationSummary(NamedTuple):
    """Rates are in percent, for each call. The 95% interval is from a bootstrap over speakers."""

    false_accept_rate: float
    false_accept_low: float
    false_accept_high: float
    call_count: int
    party_count: int
    speaker_count: int
    """The distinct speakers that clustering found among the parties."""
    narrowband_fraction: float


@dataclass(frozen=True)
class StoreCalibration:
    """What `calibrate_threshold` stores for one model."""

    summary: CalibrationSummary
    tail: Tail = field(repr=False)
    scorer: CallScorer = field(repr=False)

    def compute_threshold(self, speaker_count: int = 1) -> float:
        """Return the threshold for the false-accept rate over `speaker_count` enrolled speakers."""
        summary = self.summary
        probability = summary.false_accept_rate / 100 * summary.call_count / summary.party_count
        threshold = self.tail.compute_threshold(probability)
        # Identification extrapolates the tail, whose deviation few speakers may underestimate.
        min_deviation = 1 + _TAIL_UNCERTAINTY / math.sqrt(summary.speaker_count)
        wide_tail = self.tail._replace(deviation=max(self.tail.deviation, min_deviation))
        threshold += wide_tail.compute_threshold(probability / speaker_count)
        return round(threshold - wide_tail.compute_threshold(probability), 4)

    def covers_bandwidth(self, *, is_narrowband: bool) -> bool:
        fraction = self.summary.narrowband_fraction
        return (fraction if is_narrowband else 1 - fraction) >= _MIN_BAND_FRACTION

    def serialise(self) -> bytes:
        scorer = self.scorer
        arrays: dict[str, object] = {"summary": self.summary, "tail": self.tail}
        arrays |= {"band_means": scorer.band_means, "band_statistics": scorer.band_statistics}
        for name, speakers in (("cohort", scorer.cohort), ("agents", scorer.agents)):
            arrays |= {name: speakers[0], f"{name}_bands": speakers[1]} if speakers else {}
        return safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in arrays.items()})

    @classmethod
    def deserialise(cls, content: bytes, scorer: Scorer) -> StoreCalibration:
        arrays = safetensors.numpy.load(content)
        cohort, agents = (
            Speakers(arrays[name], arrays[f"{name}_bands"]) if name in arrays else None
            for name in ("cohort", "agents")
        )
        rates, counts, fraction = np.split(arrays["summary"], [3, 6])
        return cls(
            CalibrationSummary(*rates.tolist(), *counts.astype(int).tolist(), *fraction.tolist()),
            Tail(*arrays["tail"].tolist()),
            CallScorer(scorer, arrays["band_means"], cohort, arrays["band_statistics"], agents),
        )


def require_call_count(call_count: int, false_accept_rate: float) -> None:
    """Validate both parameters: at least four pairs of calls must be expected to be accepted."""
    if not MIN_RATE <= false_accept_rate <= MAX_RATE:
        raise BweError(
            f"false_accept_rate is {false_accept_rate:g}; give {MIN_RATE} to {MAX_RATE} percent"
        )
    required_count = max(math.ceil(20 / math.sqrt(false_accept_rate)), _MIN_SPEAKERS)
    if call_count < required_count:
        raise BweError(
            f"a false-accept rate of {false_accept_rate:g}% needs {required_count} calls with "
            f"speech, and there are {call_count}; add calls, or raise --false-accept-rate"
        )


def fit_calibration(
    scorer: Scorer, enrolled: Speakers, calls: Sequence[Speakers], false_accept_rate: float
) -> StoreCalibration:
    """Calibrate on the parties of each call. `false_accept_rate` is in percent."""
    require_call_count(len(calls), false_accept_rate)
    parties = concatenate_speakers(*calls)
    enrolled = enrolled.select(subsample_evenly(range(len(enrolled.embeddings)), _MAX_ENROLLED))
    labels = _cluster_parties(scorer, parties)
    callers = parties.average_by_label(labels)
    if (speaker_count := len(callers.embeddings)) < _MIN_SPEAKERS:
        raise BweError(
            f"the {len(calls)} calls contain about {speaker_count} different speakers, and a "
            f"calibration needs {_MIN_SPEAKERS}; add calls of other speakers"
        )
    is_agent = np.bincount(labels) >= max(_AGENT_MIN_CALLS, _AGENT_MIN_FRACTION * len(calls))

    def fit_scorer(is_used: np.ndarray) -> CallScorer:
        cohort_rows = subsample_evenly(np.flatnonzero(is_used).tolist(), _MAX_COHORT_SIZE)
        agents = callers.select(is_agent) if is_agent.any() else None
        return replace(CallScorer.fit(scorer, callers.select(cohort_rows), enrolled), agents=agents)

    folds, blocks = np.arange(speaker_count) % _FOLD_COUNT, list[_Trials]()
    for fold in np.unique(folds):
        fold_scorer = fit_scorer(folds != fold)
        blocks += _score_fold(fold_scorer, enrolled, callers, parties, labels, folds == fold)
    trials = _Trials(*map(np.concatenate, zip(*blocks, strict=True)))
    probability = false_accept_rate / 100 * len(calls) / len(labels)
    tail, replicates = _fit_tail(trials, probability)
    summary = CalibrationSummary(
        false_accept_rate,
        *compute_interval(replicates * false_accept_rate / probability),
        len(calls),
        len(labels),
        speaker_count,
        float(parties.narrowband_fractions.mean()),
    )
    return StoreCalibration(summary, tail, fit_scorer(np.ones(speaker_count, bool)))


def _cluster_parties(scorer: Scorer, parties: Speakers) -> np.ndarray:
    """Label the parties that are one speaker, so that an agent counts once in the cohort.

    Agents bias the mean and the variance of scores, so both are re-estimated from the clusters.
    """
    from scipy.cluster.hierarchy import fcluster, linkage

    labels = np.arange(len(parties.embeddings))
    upper = np.triu_indices(len(labels), 1)
    for quantiles in _NONTARGET_QUANTILES:
        centroids = parties.average_by_label(labels).embeddings
        if len(centroids) < _MIN_SPEAKERS:
            break
        enrol, test = scorer.compute_symmetric_factors(parties.embeddings, centroids.mean(axis=0))
        matrix, first_indices = enrol @ test.T, np.unique(labels, return_index=True)[1]
        scores = matrix[upper].astype(float)
        rows, columns = np.triu_indices(len(first_indices), 1)
        nontarget_scores = matrix[first_indices[rows], first_indices[columns]]
        low, high = np.quantile(nontarget_scores, quantiles)
        low_z, high_z = map(NormalDist().inv_cdf, quantiles)
        threshold = high + (_SAME_SPEAKER_DEVIATIONS - high_z) * (high - low) / (high_z - low_z)
        tree = linkage(scores.max() - scores, "average")
        labels = fcluster(tree, max(scores.max() - threshold, 1e-5), "distance") - 1
    return labels


class _Trials(NamedTuple):
    """Flat arrays. Speaker indices list first the callers, then the enrolled speakers."""

    scores: np.ndarray
    may_be_target: np.ndarray
    enrolled: np.ndarray
    callers: np.ndarray


def _score_fold(
    scorer: CallScorer,
    enrolled: Speakers,
    callers: Speakers,
    parties: Speakers,
    labels: np.ndarray,
    is_held_out: np.ndarray,
) -> Iterator[_Trials]:
    """Score the held-out callers' parties. Only a party's best match may be a target trial.

    `labels` has each party's row in `callers`, and `is_held_out` is a mask of those rows.
    """
    tests, test_labels = parties.select(is_held_out[labels]), labels[is_held_out[labels]]
    galleries = [(enrolled, len(is_held_out) + np.arange(len(enrolled.embeddings)))]
    if len(enrolled.embeddings) < _MIN_ENROLLED:
        indices = np.array(subsample_evenly(np.flatnonzero(~is_held_out).tolist(), _MAX_ENROLLED))
        galleries.append((callers.select(indices), indices))
    for speakers, indices in galleries:
        if len(indices):
            scores = Gallery(scorer, speakers).score(tests)
            is_best = scores == scores.max(axis=1, keepdims=True)
            columns = np.broadcast_arrays(scores, is_best, indices, test_labels[:, None])
            yield _Trials(*(column.ravel() for column in columns))


def _fit_tail(trials: _Trials, probability: float) -> tuple[Tail, np.ndarray]:
    """Return the tail, and bootstrap replicates of `probability` at its threshold."""
    quantile = 1 - min(_TAIL_MASS_FACTOR * probability, 0.3)
    start = float(np.quantile(trials.scores[~trials.may_be_target], quantile))
    terms = compute_tail_terms(trials.scores, trials.may_be_target, start)
    tail = Tail.from_sums(start, terms.sum(axis=1))
    speaker_count, caller_count = trials.enrolled.max() + 1, trials.callers.max() + 1
    cells = trials.enrolled * caller_count + trials.callers
    weights = np.random.default_rng(0).poisson(size=(REPLICATE_COUNT, speaker_count)).astype(float)
    tables = (
        np.bincount(cells, term, speaker_count * caller_count).reshape(speaker_count, -1)
        for term in terms
    )
    sums = np.column_stack([np.vecdot(weights @ t, weights[:, :caller_count]) for t in tables])
    threshold = tail.compute_threshold(probability)
    tails = (Tail.from_sums(start, row) for row in sums if row[1])
    return tail, np.array([replicate.compute_probability(threshold) for replicate in tails])
