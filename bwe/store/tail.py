"""The upper tail of the non-target score distribution, estimated from unlabelled trials."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_EM_ITERATIONS = 50
_MIN_TARGET_EXCESS, _MIN_TARGET_DEVIATION = 1.5, 0.7  # In non-target standard deviations.
_STANDARD_NORMAL = NormalDist()


class Tail(NamedTuple):
    """A Gaussian fitted to the highest non-target scores. It need not fit the lower ones."""

    mean: float
    deviation: float

    @classmethod
    def from_sums(cls, start: float, sums: np.ndarray) -> Tail:
        """Match the mass and the mean excess above `start`, from summed `compute_tail_terms`."""
        total, above, excess = np.maximum(sums, 1e-9).tolist()
        mass = min(above / total, 0.5)
        quantile = -_STANDARD_NORMAL.inv_cdf(mass)
        deviation = excess / above / (_STANDARD_NORMAL.pdf(quantile) / mass - quantile)
        return cls(start - quantile * deviation, deviation)

    def compute_threshold(self, probability: float) -> float:
        return self.mean - self.deviation * _STANDARD_NORMAL.inv_cdf(probability)

    def compute_probability(self, threshold: float) -> float:
        return _STANDARD_NORMAL.cdf((self.mean - threshold) / self.deviation)


def compute_tail_terms(scores: np.ndarray, may_be_target: np.ndarray, start: float) -> np.ndarray:
    """Return each trial's terms of the sufficient statistics of a `Tail`, shaped (3, trials).

    The terms are its non-target posterior p, p if its score exceeds `start`, and p times the
    excess. Scores above `start` are modelled as a mixture, fitted by EM, of the non-target tail and
    a target Gaussian. Only the trials in `may_be_target` can be targets.
    """
    is_above = scores > start
    terms = np.array([np.ones(len(scores)), is_above, is_above * (scores - start)], float)
    candidates = np.flatnonzero(is_above & may_be_target)
    values, sums = scores[candidates], terms.sum(axis=1)
    posteriors = (values > start + _MIN_TARGET_EXCESS).astype(float)
    for _ in range(_EM_ITERATIONS if posteriors.any() else 0):
        nontarget_sums = sums - terms[:, candidates] @ posteriors
        count = posteriors.sum() + 1e-9
        mean = max(posteriors @ values / count, start + _MIN_TARGET_EXCESS)
        deviation = max(np.sqrt(posteriors @ (values - mean) ** 2 / count), _MIN_TARGET_DEVIATION)
        tail = Tail.from_sums(start, nontarget_sums)
        log_odds = _compute_log_density(values, count, mean, deviation)
        log_odds = log_odds - _compute_log_density(values, nontarget_sums[0], *tail)
        posteriors = (1 + np.tanh(log_odds / 2)) / 2
    terms[:, candidates] *= 1 - posteriors
    return terms


def _compute_log_density(
    values: np.ndarray, count: float, mean: float, deviation: float
) -> np.ndarray:
    return np.log(count / deviation) - ((values - mean) / deviation) ** 2 / 2
