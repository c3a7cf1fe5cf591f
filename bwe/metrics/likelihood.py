"""Metrics of scores as natural-log likelihood ratios: Cllr, minCllr and the actual DCF."""

import numpy as np

from bwe.data.trials import Trials
from bwe.metrics.detection import (
    MAX_SCORE,
    TARGET_PRIORS,
    clip_scores,
    compute_bootstrap_rates,
    compute_margins,
    list_breakpoints,
    list_quantiles,
    summarise_interval,
)

LIKELIHOOD_LABELS = {"cllr": "Cllr", "min_cllr": "minCllr"} | {
    name.replace("min", "act"): f"actDCF({prior})" for name, prior in TARGET_PRIORS.items()
}
_BAYES_THRESHOLDS = {
    name.replace("min", "act"): np.log(1 / p - 1) for name, p in TARGET_PRIORS.items()
}
_BIN_COUNT = 500


def _compute_metrics(
    edges: np.ndarray,
    target_fractions: np.ndarray,
    nontarget_fractions: np.ndarray,
    costs: np.ndarray,
) -> dict[str, float]:
    """Return the metrics from the fractions of each trial type in the bins starting at `edges`."""
    from scipy.optimize import isotonic_regression

    is_occupied = target_fractions + nontarget_fractions > 0
    t, n = target_fractions[is_occupied], nontarget_fractions[is_occupied]
    posteriors = isotonic_regression(t / (t + n), weights=t + n).x
    log_likelihood = t @ np.log2(posteriors.clip(1e-300))
    log_likelihood += n @ np.log2((1 - posteriors).clip(1e-300))
    metrics = {
        "cllr": (target_fractions @ costs[0] + nontarget_fractions @ costs[1]) / 2,
        "min_cllr": -log_likelihood / 2,
    }
    for name, threshold in _BAYES_THRESHOLDS.items():
        is_accepted = edges >= threshold
        miss = target_fractions[~is_accepted].sum()
        metrics[name] = miss + np.exp(threshold) * nontarget_fractions[is_accepted].sum()
    return {name: float(value) for name, value in metrics.items()}


def _bin_llrs(
    llrs: np.ndarray, is_target: np.ndarray, edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fraction of trials in each bin, and their mean cost in bits.

    Both are shaped (2, bins): targets, then non-targets.
    """
    bins, fractions, costs = np.searchsorted(edges, llrs, "right") - 1, [], []
    for mask, sign in ((is_target, -1), (~is_target, 1)):
        counts = np.bincount(bins[mask], minlength=len(edges))
        cost_bits = np.logaddexp(0, sign * llrs[mask]) / np.log(2)
        fractions.append(counts / counts.sum())
        costs.append(np.bincount(bins[mask], cost_bits, len(edges)) / counts.clip(1))
    return np.array(fractions), np.array(costs)


def likelihood_measures(
    trials: Trials, llrs: np.ndarray, speakers: dict[str, str] | None = None
) -> dict[str, float]:
    """Return each metric in `LIKELIHOOD_LABELS` for `llrs`, shaped (trials,).

    The `_low` and `_high` keys come from the same bootstrap as in `evaluate`. Cllr is infinite if
    an infinite LLR has the wrong sign.
    """
    llrs = clip_scores(llrs)
    target_llrs, fixed_edges = llrs[trials.is_target], [-np.inf, *_BAYES_THRESHOLDS.values()]
    # Isotonic regression pools all the non-targets between two targets, so these bins are exact.
    edges = list_breakpoints(target_llrs, fixed_edges)
    fractions, costs = _bin_llrs(llrs, trials.is_target, edges)
    metrics = _compute_metrics(edges, fractions[0], fractions[1], costs)
    quantile_llrs = np.quantile(target_llrs, list_quantiles(_BIN_COUNT), method="lower")
    edges = np.union1d(fixed_edges, quantile_llrs)
    miss, false_alarm = compute_bootstrap_rates(trials, llrs, np.append(edges, np.inf), speakers)
    costs = _bin_llrs(llrs, trials.is_target, edges)[1]
    replicates = [
        _compute_metrics(edges, t, n, costs)
        for t, n in zip(np.diff(miss), -np.diff(false_alarm), strict=True)
    ]
    margins = compute_margins(trials, speakers)
    for name in LIKELIHOOD_LABELS:
        margin = margins.get(name.replace("act", "min"), margins["eer"] / 100)
        values = np.array([replicate[name] for replicate in replicates])
        metrics |= summarise_interval(name, values, margin, min_value=0)
    return {name: np.inf if value > MAX_SCORE**0.5 else value for name, value in metrics.items()}
