"""Testing a calibration's fit on non-target scores from the case's own population and channel.

A shift is how far those scores lie above the calibration set's non-target scores, in the latter's
standard deviations. A shift of 1 overstates an LLR by about 4.
"""

import numpy as np

SIMULATION_SHIFT = 0.4
"""Assumed between two calls and a simulated channel, when nothing measures it."""
MAX_SHIFT = 2.0
"""A smaller shift is subtracted from the scores. With a larger one, there is no ratio."""
MIN_SPEAKERS, MAX_REFERENCES = 5, 60
_MEDIAN_ERROR = 1.25  # The standard error of a normal median, times the root of the count.
_IQR_DEVIATIONS, _TAIL_DEVIATIONS = 1.349, 2.33


def estimate_min_shift(standard_scores: np.ndarray) -> float:
    """Return the shift of one file's scores against distinct speakers, less two standard errors.

    At most one of those speakers is the file's own, which the median ignores.
    """
    error = _MEDIAN_ERROR / np.sqrt(len(standard_scores))
    return max(float(np.median(standard_scores) - 2 * error), 0)


def estimate_tail_shift(scores: np.ndarray, nontarget_scores: np.ndarray) -> float:
    """Return the shift at the 99th percentile of unlabelled `scores`, of which few are targets.

    That percentile is extrapolated from the quartiles, which those targets hardly move.
    """

    def extrapolate_tail(values: np.ndarray) -> float:
        low, median, high = np.percentile(values, [25, 50, 75])
        return median + _TAIL_DEVIATIONS * (high - low) / _IQR_DEVIATIONS

    difference = extrapolate_tail(scores) - extrapolate_tail(nontarget_scores)
    return float(difference / nontarget_scores.std())
