"""Calibrating a set's scores, and validating that on speakers that it was not fitted to."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from bwe.backend.calibration import Calibration, compute_empirical_bounds

_FOLD_COUNT = 6
_MAX_NONTARGETS = 30_000


class Scores(NamedTuple):
    """Scored pairs of a set's clips. `speakers` holds speaker indices, shaped (2, pairs).

    With two variants, two clips are scored in both orders, and only one of those `is_distinct`.
    """

    values: np.ndarray
    speakers: np.ndarray
    is_distinct: np.ndarray

    @property
    def is_target(self) -> np.ndarray:
        return self.speakers[0] == self.speakers[1]

    @property
    def has_both_classes(self) -> bool:
        is_target = self.is_target[self.is_distinct]
        return 0 < is_target.sum() < len(is_target)

    @property
    def speaker_count(self) -> int:
        return len(np.unique(self.speakers))

    def select(self, mask: np.ndarray) -> Scores:
        return Scores(self.values[mask], self.speakers[:, mask], self.is_distinct[mask])

    def select_distinct(self) -> Scores:
        return self.select(self.is_distinct)


@dataclass(frozen=True)
class ScoreCalibration:
    """Maps scores to LLRs. `shift` lowers their support for H1; see `bwe.forensic.mismatch`."""

    calibration: Calibration
    nontarget_mean: float
    nontarget_deviation: float
    shift: float

    @classmethod
    def fit(cls, scores: Scores, shift: float = 0) -> ScoreCalibration:
        """Bound the LLRs by distinct pairs of clips, and by the number of pairs of speakers."""
        calibration, distinct = (
            Calibration.fit(scores.values, scores.is_target),
            scores.select_distinct(),
        )
        llrs = calibration.compute_unbounded_llrs(distinct.values)
        low, high = compute_empirical_bounds(llrs, distinct.is_target)
        first, second = np.sort(distinct.speakers[:, ~distinct.is_target], axis=0)
        limit = math.log(len(np.unique(first * (second.max() + 1) + second)) + 1)
        calibration = replace(calibration, bounds=(max(low, -limit), min(high, limit)))
        nontargets = scores.values[~scores.is_target]
        mean, deviation = float(nontargets.mean()), float(nontargets.std()) + 1e-12
        return cls(calibration.apply_shrinkage(scores.speaker_count), mean, deviation, shift)

    @property
    def bounds(self) -> tuple[float, float]:
        return self.calibration.bounds

    def standardise(self, score: float) -> float:
        return (score - self.nontarget_mean) / self.nontarget_deviation

    def __call__(self, scores: np.ndarray, min_score_rise: float = 0) -> np.ndarray:
        """A positive LLR is that of the score less its rise by mismatch, but at least 0."""
        rise = max(self.shift * self.nontarget_deviation, min_score_rise)
        return np.minimum(self.calibration(scores), self.calibration(scores - rise).clip(0))


@dataclass(frozen=True)
class Validation:
    """`llrs` are those of distinct pairs whose speakers the calibration did not see."""

    llrs: Scores
    is_cross_validated: bool

    @classmethod
    def from_validation_set(cls, calibration: ScoreCalibration, scores: Scores) -> Validation:
        scores = scores.select_distinct()
        return cls(scores._replace(values=calibration(scores.values)), False)

    @classmethod
    def from_folds(cls, scores: Scores, shift: float = 0) -> Validation:
        """Calibrate each pair on the folds that contain neither of its speakers.

        If those folds lack target or non-target pairs, the pair gets an LLR of 0.
        """
        scores = scores.select_distinct()
        step = np.count_nonzero(~scores.is_target) // _MAX_NONTARGETS + 1
        scores = scores.select(scores.is_target | (np.cumsum(~scores.is_target) % step == 0))
        folds, llrs = np.sort(scores.speakers % _FOLD_COUNT, axis=0), np.zeros(len(scores.values))
        for pair in combinations_with_replacement(range(_FOLD_COUNT), 2):
            is_tested = (folds[0] == pair[0]) & (folds[1] == pair[1])
            training = scores.select(~np.isin(folds, pair).any(axis=0))
            if is_tested.any() and training.has_both_classes:
                llrs[is_tested] = ScoreCalibration.fit(training, shift)(scores.values[is_tested])
        return cls(scores._replace(values=llrs), True)

    @property
    def target_llrs(self) -> np.ndarray:
        return self.llrs.values[self.llrs.is_target]

    @property
    def nontarget_llrs(self) -> np.ndarray:
        return self.llrs.values[~self.llrs.is_target]

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Cllr and minCllr, each with `_low` and `_high` from a bootstrap over speakers."""
        from bwe.data.trials import Trials
        from bwe.metrics.likelihood import likelihood_measures

        names = [str(index) for index in range(self.llrs.speakers.max() + 1)]
        trials = Trials(names, self.llrs.speakers, self.llrs.is_target)
        return likelihood_measures(trials, self.llrs.values, {name: name for name in names})

    @property
    def cllr(self) -> float:
        costs = (
            np.logaddexp(0, -self.target_llrs).mean() + np.logaddexp(0, self.nontarget_llrs).mean()
        )
        return float(costs / np.log(4))

    def __str__(self) -> str:
        low, high = self.metrics["cllr_low"], self.metrics["cllr_high"]
        return f"Cllr {self.cllr:.2f} (95% interval {low:.2f} to {high:.2f})"
