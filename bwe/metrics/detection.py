"""EER and minDCF, with a bootstrap over speakers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from bwe.errors import BweError

TARGET_PRIORS = {"min_dcf": 0.01, "min_dcf_0.001": 0.001}
DETECTION_LABELS = {"eer": "EER %"} | {
    name: f"minDCF({prior})" for name, prior in TARGET_PRIORS.items()
}
ERROR_RATE_LABELS = {"miss": "Miss %", "false_accept": "False accept %"}
DEFAULT_FALSE_ACCEPT_RATE = 0.01
"""The fraction of non-target trials that the default threshold accepts."""
REPLICATE_COUNT = 1000
_GRID_SIZE = 768  # Target scores used as bootstrap thresholds. Point estimates use all.
MAX_SCORE = 1e300
"""Replaces an infinite score, so that a finite threshold lies on each side of every score."""


class TrialList(Protocol):
    """The fields of `bwe.data.trials.Trials`, whose module imports Arrow and so loads slowly."""

    @property
    def ids(self) -> list[str]: ...
    @property
    def sides(self) -> np.ndarray: ...
    @property
    def is_target(self) -> np.ndarray: ...


@dataclass(frozen=True)
class DetectionResult:
    """The value and bootstrap replicates of each metric, and the DET curve on a threshold grid.

    Results on the same trials resample the same speakers, so their replicates are paired.
    """

    values: dict[str, float]
    replicates: dict[str, np.ndarray]
    miss: np.ndarray
    false_alarm: np.ndarray
    margins: dict[str, float]
    """The half-width of each metric's interval if its replicates do not vary."""
    value_range: tuple[float, float] = (0, 1)
    """The limits of a metric, as fractions."""

    def to_summary(self) -> dict[str, float]:
        """Return each metric, with `_low` and `_high` keys for its 95% confidence interval."""
        summary: dict[str, float] = {}
        for name, value in self.values.items():
            limits = np.multiply(self.value_range, _get_scale(name))
            interval = summarise_interval(name, self.replicates[name], self.margins[name], *limits)
            summary |= {name: value} | interval
        return summary

    def compute_difference(self, other: DetectionResult) -> DetectionResult:
        """Return the paired difference `self` − `other` of each metric, on the same trials."""
        return replace(
            self,
            value_range=(-1, 1),
            values={name: value - other.values[name] for name, value in self.values.items()},
            replicates={
                name: replicates - other.replicates[name]
                for name, replicates in self.replicates.items()
            },
        )


def compute_interval(replicates: np.ndarray) -> tuple[float, float]:
    """Return the 95% percentile interval."""
    low, high = np.percentile(replicates, [2.5, 97.5])
    return float(low), float(high)


def summarise_interval(
    name: str,
    replicates: np.ndarray,
    margin: float = 0,
    min_value: float = -np.inf,
    max_value: float = np.inf,
) -> dict[str, float]:
    """Return the 95% interval of metric `name`, under the keys `<name>_low` and `<name>_high`.

    An empty interval is widened by `margin` on each side, up to `min_value` and `max_value`.
    """
    low, high = compute_interval(replicates)
    if high - low < 1e-9:
        low, high = max(low - margin, min_value), min(high + margin, max(high, max_value))
    return {f"{name}_low": float(low), f"{name}_high": float(high)}


def _get_scale(name: str) -> int:
    return 100 if name == "eer" or name in ERROR_RATE_LABELS else 1


def count_target_speakers(trials: TrialList, speakers: Mapping[str, str] | None) -> int:
    return len(np.unique(_index_trial_speakers(trials, speakers)[0, trials.is_target]))


def compute_margins(trials: TrialList, speakers: Mapping[str, str] | None) -> dict[str, float]:
    """Return each metric's exact binomial (Clopper-Pearson) 95% bound after no errors in n trials.

    For a DCF, the non-target count is divided by the weight of a false accept. With one or two
    target speakers, nothing estimates the variation between speakers, so n is the speaker count.
    """
    target_count, nontarget_count = trials.is_target.sum(), (~trials.is_target).sum()
    if (speaker_count := count_target_speakers(trials, speakers)) <= 2:
        target_count = nontarget_count = speaker_count
    counts = {"miss": target_count, "false_accept": nontarget_count} | {
        name: min(target_count, nontarget_count / (1 / prior - 1))
        for name, prior in ({"eer": 0.5} | TARGET_PRIORS).items()
    }
    return {name: float(_get_scale(name) * (1 - 0.025 ** (1 / n))) for name, n in counts.items()}


def clip_scores(scores: np.ndarray) -> np.ndarray:
    """Return `scores` as float64 within ±`MAX_SCORE`. Raise `BweError` if one is NaN."""
    if np.isnan(scores := np.asarray(scores, np.float64)).any():
        raise BweError(f"scores[{np.isnan(scores).argmax()}] is NaN; give every trial a score")
    return scores.clip(-MAX_SCORE, MAX_SCORE)


def _compute_rejecting_threshold(score: float) -> float:
    return max(score + 1, np.nextafter(score, np.inf))


def list_quantiles(count: int) -> np.ndarray:
    """Return `count` quantiles with evenly spaced log odds, which are dense in both tails."""
    return 1 / (1 + np.exp(-np.linspace(-9, 9, count)))


def evaluate(
    trials: TrialList, scores: np.ndarray, speakers: Mapping[str, str] | None = None
) -> DetectionResult:
    """Return the EER, in percent, and the minDCFs of `scores`, shaped (trials,).

    `speakers` maps each id in `trials` to its speaker, for the bootstrap. Without it, ids that are
    connected by target trials are treated as one speaker.
    """
    curve = _DetCurve(scores, trials.is_target)
    grid_indices = (list_quantiles(_GRID_SIZE) * len(curve.target_scores)).astype(int)
    grid = list_breakpoints(curve.target_scores[grid_indices])
    replicates = _compute_metrics(*compute_bootstrap_rates(trials, scores, grid, speakers))
    values = compute_point_estimates(scores, trials.is_target)
    margins = compute_margins(trials, speakers)
    return DetectionResult(values, replicates, *curve.compute_rates(grid), margins)


def compute_point_estimates(scores: np.ndarray, is_target: np.ndarray) -> dict[str, float]:
    """Return the EER, in percent, and the minDCFs, without confidence intervals."""
    curve = _DetCurve(scores, is_target)
    metrics = _compute_metrics(*curve.compute_rates(list_breakpoints(curve.target_scores)))
    return {name: float(value) for name, value in metrics.items()}


def find_threshold(scores: np.ndarray, is_target: np.ndarray) -> float:
    """Return the lowest score that, as a threshold, meets `DEFAULT_FALSE_ACCEPT_RATE`."""
    scores = clip_scores(scores)
    nontarget_scores = np.sort(scores[~is_target])
    false_accept_count = int(DEFAULT_FALSE_ACCEPT_RATE * len(nontarget_scores))
    max_rejected_score = nontarget_scores[-1 - false_accept_count]
    if len(accepted_scores := scores[scores > max_rejected_score]):
        return float(accepted_scores.min())
    return float(_compute_rejecting_threshold(max_rejected_score))


def find_optimal_thresholds(scores: np.ndarray, is_target: np.ndarray) -> dict[str, float]:
    """Return the thresholds of the EER and the minDCFs. A score at or above one is accepted."""
    grid = np.unique(clip_scores(scores))
    grid = np.append(grid, _compute_rejecting_threshold(grid[-1]))
    miss, false_alarm = _DetCurve(scores, is_target).compute_rates(grid)
    costs = {"eer": abs(miss - false_alarm)} | _compute_costs(miss, false_alarm)
    return {f"{name}_threshold": float(grid[cost.argmin()]) for name, cost in costs.items()}


def compute_error_rates(
    trials: TrialList, scores: np.ndarray, threshold: float, speakers: Mapping[str, str] | None
) -> DetectionResult:
    """Return `miss` and `false_accept` in percent. `threshold` is fixed in all replicates."""
    grid = np.array([threshold, np.inf])
    rates = _DetCurve(scores, trials.is_target).compute_rates(grid)
    replicates = compute_bootstrap_rates(trials, scores, grid, speakers)
    return DetectionResult(
        {name: 100 * float(rate[0]) for name, rate in zip(ERROR_RATE_LABELS, rates, strict=True)},
        {name: 100 * rate[:, 0] for name, rate in zip(ERROR_RATE_LABELS, replicates, strict=True)},
        *rates,
        compute_margins(trials, speakers),
    )


class _DetCurve:
    def __init__(self, scores: np.ndarray, is_target: np.ndarray) -> None:
        scores = clip_scores(scores)
        self.target_scores = np.sort(scores[is_target])
        self.nontarget_scores = np.sort(scores[~is_target])

    def compute_rates(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        miss = np.searchsorted(self.target_scores, thresholds) / len(self.target_scores)
        rejected_counts = np.searchsorted(self.nontarget_scores, thresholds)
        return miss, 1 - rejected_counts / len(self.nontarget_scores)


def list_breakpoints(
    target_scores: np.ndarray, fixed_thresholds: Sequence[float] = (-np.inf, np.inf)
) -> np.ndarray:
    """Return `fixed_thresholds` and the DET curve's corners: at and just above each target."""
    next_scores = np.nextafter(target_scores, np.inf)
    return np.unique(np.concatenate([fixed_thresholds, target_scores, next_scores]))


def _compute_costs(miss: np.ndarray, false_alarm: np.ndarray) -> dict[str, np.ndarray]:
    return {name: miss + (1 / prior - 1) * false_alarm for name, prior in TARGET_PRIORS.items()}


def _compute_metrics(miss: np.ndarray, false_alarm: np.ndarray) -> dict[str, np.ndarray]:
    """Return the EER and minDCFs of DET curves whose thresholds increase along the last axis.

    The EER is interpolated linearly between the two points where `miss` crosses `false_alarm`.
    """
    gap = miss - false_alarm
    crossing_index = (gap >= 0).argmax(axis=-1, keepdims=True)
    gap0, gap1, miss0, miss1 = (
        np.take_along_axis(curve, crossing_index - lag, -1)[..., 0]
        for curve in (gap, miss)
        for lag in (1, 0)
    )
    costs = {name: cost.min(axis=-1) for name, cost in _compute_costs(miss, false_alarm).items()}
    return {"eer": 100 * (miss0 + (miss1 - miss0) * gap0 / (gap0 - gap1))} | costs


def _index_trial_speakers(trials: TrialList, speakers: Mapping[str, str] | None) -> np.ndarray:
    """Return speaker indices shaped (2, trials), assigned in the order of `trials.ids`."""
    if speakers is None:
        return label_components(len(trials.ids), trials.sides[:, trials.is_target])[trials.sides]
    indices: dict[str, int] = {}
    speaker_indices = [indices.setdefault(speakers[name], len(indices)) for name in trials.ids]
    return np.array(speaker_indices)[trials.sides]


def label_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return the connected-component index of each node. `edges` is shaped (2, edges)."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), (node_count, node_count))
    return csgraph.connected_components(graph, directed=False)[1]


def compute_bootstrap_rates(
    trials: TrialList, scores: np.ndarray, grid: np.ndarray, speakers: Mapping[str, str] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Resample speakers with replacement, and return the miss and false-alarm rates at `grid`.

    Both are shaped (replicates, thresholds). The weight of a target trial is its speaker's draw
    count, and that of a non-target trial is the product of its two speakers' draw counts.
    """
    from scipy.sparse import csr_array

    enrol, test = _index_trial_speakers(trials, speakers).astype(np.int64)
    speaker_count, is_target = max(enrol.max(), test.max()) + 1, trials.is_target
    bins = np.searchsorted(grid, clip_scores(scores), "right")  # The first rejecting threshold.

    def count_pairs(rows: np.ndarray, columns: np.ndarray, *shape: int) -> csr_array:
        return csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape)

    target_counts = count_pairs(bins[is_target], enrol[is_target], len(grid), speaker_count)
    cells, cell_indices = np.unique(
        bins[~is_target] * speaker_count + enrol[~is_target], return_inverse=True
    )
    cell_test_counts = count_pairs(cell_indices, test[~is_target], len(cells), speaker_count)
    cell_to_bin = count_pairs(cells // speaker_count, np.arange(len(cells)), len(grid), len(cells))
    rng = np.random.default_rng(0)
    miss_rates, false_alarm_rates = list[np.ndarray](), list[np.ndarray]()
    while sum(map(len, miss_rates)) < REPLICATE_COUNT:
        draws = [
            np.bincount(rng.integers(speaker_count, size=speaker_count), minlength=speaker_count)
            for _ in range(50)
        ]
        weights = np.stack(draws, axis=1, dtype=np.float32)
        miss_counts = np.cumsum(target_counts @ weights, axis=0, dtype=np.float64)
        cell_weights = (cell_test_counts @ weights) * weights[cells % speaker_count]
        reject_counts = np.cumsum(cell_to_bin @ cell_weights, axis=0, dtype=np.float64)
        is_valid = (miss_counts[-1] > 0) & (reject_counts[-1] > 0)  # Both trial types must occur.
        miss_rates.append((miss_counts[:, is_valid] / miss_counts[-1, is_valid]).T)
        false_alarm_rates.append(1 - (reject_counts[:, is_valid] / reject_counts[-1, is_valid]).T)
    return np.vstack(miss_rates)[:REPLICATE_COUNT], np.vstack(false_alarm_rates)[:REPLICATE_COUNT]
