import json

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import norm
from sklearn.metrics import roc_curve

from bwe.data.trials import Trials
from bwe.metrics import evaluate
from bwe.metrics.detection import compute_point_estimates, find_optimal_thresholds, find_threshold
from bwe.metrics.summary import format_summary, summarise


def compute_sklearn_metrics(is_target, scores, weights=None):
    false_alarm, hit, _ = roc_curve(is_target, scores, sample_weight=weights)
    indices, miss = np.arange(len(hit)), 1 - hit
    crossing = brentq(lambda x: np.interp(x, indices, miss - false_alarm), 0, indices[-1])
    return 100 * np.interp(crossing, indices, miss), (miss + 99 * false_alarm).min()


def sample_trials(seed, speaker_count=30, clip_count=5):
    """Return all pairs of clips. Target scores depend on the speaker, so trials are correlated."""
    rng = np.random.default_rng(seed)
    a, b = np.triu_indices(speaker_count * clip_count, 1)
    is_target = a // clip_count == b // clip_count
    scores = rng.normal(size=len(a)) + is_target * rng.normal(3, 1, speaker_count)[a // clip_count]
    return (
        Trials.from_pairs([f"{n:04}" for n in a], [f"{n:04}" for n in b], is_target),
        scores,
        a // clip_count,
        b // clip_count,
    )


@pytest.mark.parametrize("seed", range(12))
def test_point_estimates_match_scikit_learn(seed):
    trials, scores, *_ = sample_trials(seed, speaker_count=6, clip_count=3)
    scores = scores.round([0, 1, 9][seed % 3])
    values = evaluate(trials, scores).values
    assert (values["eer"], values["min_dcf"]) == pytest.approx(
        compute_sklearn_metrics(trials.is_target, scores)
    )


@pytest.mark.parametrize(("scores", "eer"), [([1, 0], 0), ([0, 1], 100), ([1, 1], 50)])
def test_eer_of_degenerate_scores(scores, eer):
    trials = Trials.from_pairs(["a", "a"], ["b", "c"], np.array([True, False]))
    summary = evaluate(trials, np.array(scores, float)).to_summary()
    assert summary["eer_low"] <= summary["eer"] == eer <= summary["eer_high"]


def test_bootstrap_replicates_match_resampled_speaker_eers():
    trials, scores, a, b = sample_trials(0)
    rng = np.random.default_rng(0)
    for replicate in evaluate(trials, scores).replicates["eer"][:10]:
        draw_counts = np.bincount(rng.integers(30, size=30), minlength=30)
        weights = np.where(trials.is_target, draw_counts[a], draw_counts[a] * draw_counts[b])
        assert replicate == pytest.approx(
            compute_sklearn_metrics(trials.is_target, scores, weights)[0], abs=0.1
        )


def test_intervals_cover_true_eer():
    true_eer = 100 * norm.cdf(-3 / (1 + np.sqrt(2)))  # N(0, 1) against N(3, 2)
    summaries = [evaluate(*sample_trials(seed)[:2]).to_summary() for seed in range(40)]
    assert sum(s["eer_low"] < true_eer < s["eer_high"] for s in summaries) >= 33
    eer_std = np.std([s["eer"] for s in summaries])
    mean_width = np.mean([s["eer_high"] - s["eer_low"] for s in summaries])
    assert mean_width == pytest.approx(3.92 * eer_std, rel=0.3)


def test_command_matches_compute_eer(tmp_path, run_command):
    trials, scores, *_ = sample_trials(1)
    trials.write(tmp_path / "trials")
    trials.write_scores(tmp_path / "scores", scores)
    labelled = "".join(
        f"{s} {'target' if t else 'nontarget'}\n"
        for s, t in zip(scores, trials.is_target, strict=True)
    )
    reference = float(run_command("compute-eer", "-", stdin=labelled.encode()).stdout)
    actual = json.loads(
        run_command("bwe", "metrics", "trials", "scores", "--json", cwd=tmp_path).stdout
    )
    assert actual["eer"] == pytest.approx(reference, abs=100 / actual["targets"])


@pytest.mark.parametrize("seed", range(5))
def test_thresholds_reproduce_their_error_rates(seed):
    rng = np.random.default_rng(seed)
    is_target = rng.random(3000) < 0.2
    scores = (rng.normal(size=3000) + 2 * is_target).round(2)  # With ties.

    def compute_error_rates(threshold):
        return np.mean(scores[is_target] < threshold), np.mean(scores[~is_target] >= threshold)

    thresholds = find_optimal_thresholds(scores, is_target)
    values = compute_point_estimates(scores, is_target)
    assert compute_error_rates(thresholds["eer_threshold"]) == pytest.approx(
        [values["eer"] / 100] * 2, abs=0.005
    )
    assert np.dot(compute_error_rates(thresholds["min_dcf_threshold"]), [1, 99]) == pytest.approx(
        values["min_dcf"]
    )
    threshold = find_threshold(scores, is_target)
    assert (
        compute_error_rates(threshold)[1]
        <= 0.01
        < compute_error_rates(scores[scores < threshold].max())[1]
    )


def test_score_comparison_uses_paired_bootstrap():
    rng, (a, b) = np.random.default_rng(0), np.triu_indices(120, 1)
    trials = Trials.from_pairs(a.astype(str), b.astype(str), a // 6 == b // 6)
    scores = rng.normal(size=len(a)) + rng.uniform(0, 4, 20)[a // 6] * trials.is_target
    summary = summarise(trials, scores, scores - 0.3 * trials.is_target)
    difference = summary["difference"]
    assert difference["eer"] == pytest.approx(summary["other"]["eer"] - summary["eer"])
    assert summary["other"]["eer_low"] < summary["eer"]  # The unpaired intervals overlap.
    assert 0 < difference["eer_low"] < difference["eer"] < difference["eer_high"]
    assert difference["false_accept"] == 0
    assert f"({difference['eer_low']:.3f}, {difference['eer_high']:.3f})" in format_summary(summary)
