"""Calibration of scores to natural-log likelihood ratios (LLRs), with empirical bounds."""

from dataclasses import dataclass, replace

import numpy as np

_RIDGE = 1e-6  # Keeps the fit finite when target and non-target scores are separable.
_THRESHOLD_STEP = 0.01
_PRIOR_SPEAKERS = 5


@dataclass(frozen=True)
class Calibration:
    """An affine map from the scores of one system, or of several (fusion), to bounded LLRs."""

    weights: np.ndarray
    offset: float
    bounds: tuple[float, float]
    llr_scale: float = 1
    """Shrinkage factor that multiplies the fitted LLR before `bounds` are applied."""

    @classmethod
    def fit(cls, scores: np.ndarray, is_target: np.ndarray) -> Calibration:
        """Minimise Cllr by logistic regression. `scores` is (trials,) or (trials, systems).

        Newton's method is implemented here, since importing scikit-learn would double the run time
        of `bwe compare`.
        """
        scores = scores.reshape(len(scores), -1)
        mean, std = scores.mean(axis=0), scores.std(axis=0) + 1e-12
        x = np.column_stack([(scores - mean) / std, np.ones(len(scores))])
        trial_weights = np.where(is_target, 1 / is_target.sum(), 1 / (~is_target).sum()) / 2
        w = np.zeros(x.shape[1])
        for _ in range(100):
            p = (1 + np.tanh(x @ w / 2)) / 2
            hessian = (x.T * (trial_weights * p * (1 - p))) @ x + _RIDGE * np.eye(len(w))
            step = np.linalg.solve(hessian, x.T @ (trial_weights * (is_target - p)) - _RIDGE * w)
            w += step / max(1, abs(step).max() / 2)
            if abs(step).max() < 1e-7:
                break
        weights = w[:-1] / std
        bounds = compute_empirical_bounds(x @ w, is_target)
        return cls(weights, float(w[-1] - weights @ mean), bounds)

    def compute_unbounded_llrs(self, scores: np.ndarray) -> np.ndarray:
        return scores.reshape(len(scores), -1) @ self.weights + self.offset

    def apply_shrinkage(self, speaker_count: int) -> Calibration:
        """Return a copy that shrinks LLRs towards 0, since a fit to few speakers overfits."""
        return replace(self, llr_scale=speaker_count / (speaker_count + _PRIOR_SPEAKERS))

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return (self.llr_scale * self.compute_unbounded_llrs(scores)).clip(*self.bounds)


def compute_empirical_bounds(llrs: np.ndarray, is_target: np.ndarray) -> tuple[float, float]:
    """Return the empirical lower and upper bounds (ELUB) of `llrs`.

    See Vergeer et al. (Science & Justice 56, 2016). One misleading target and one misleading
    non-target trial are added. The bounds are the first thresholds, outward from 0, at which
    decisions from the LLRs would cost more than ignoring the evidence.
    """
    target_llrs, nontarget_llrs = np.sort(llrs[is_target]), np.sort(llrs[~is_target])

    def find_bound(sign: int, max_magnitude: float) -> float:
        thresholds = sign * np.arange(0, max(max_magnitude, 0) + _THRESHOLD_STEP, _THRESHOLD_STEP)
        miss = (np.searchsorted(target_llrs, thresholds, "right") + 1) / (len(target_llrs) + 1)
        rejected_counts = np.searchsorted(nontarget_llrs, thresholds, "right")
        false_alarm = 1 - rejected_counts / (len(nontarget_llrs) + 1)
        odds = np.exp(thresholds)
        is_informative = miss + odds * false_alarm <= np.minimum(odds, 1)
        return float(thresholds[max(int(np.append(is_informative, False).argmin()) - 1, 0)]) + 0.0

    return (
        find_bound(-1, min(-llrs.min(), np.log(len(target_llrs) + 1))),
        find_bound(1, min(llrs.max(), np.log(len(nontarget_llrs) + 1))),
    )
