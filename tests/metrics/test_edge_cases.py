"""Scores on different scales, infinite scores, distances, and bootstraps that do not vary."""

import inspect
import json
import typing

import numpy as np
import pytest
from scipy.stats import binomtest

from bwe.data.trials import Trials
from bwe.errors import BweError
from bwe.metrics import evaluate
from bwe.metrics.likelihood import likelihood_measures
from bwe.metrics.quality import quality, quality_of_paths
from bwe.metrics.summary import summarise


def sample_trials(speaker_count=14, clip_count=2, separation=2):
    a, b = np.triu_indices(speaker_count * clip_count, 1)
    names = np.array([f"s{n // clip_count}/session/{n}" for n in range(b.max() + 1)])
    trials = Trials.from_pairs(names[a], names[b], a // clip_count == b // clip_count)
    return trials, np.random.default_rng(0).normal(size=len(a)) + separation * trials.is_target


def test_each_system_has_its_own_threshold():
    trials, scores = sample_trials()
    summary = summarise(trials, scores, 10 * scores + 5)
    assert summary["other"]["threshold"] == pytest.approx(10 * summary["threshold"] + 5)
    assert summary["difference"]["miss"] == summary["difference"]["false_accept"] == 0
    summary = summarise(trials, scores, 10 * scores, threshold=[1, 10])
    assert summary["other"]["miss"] == summary["miss"] > 0
    notes = []
    summarise(trials, scores, 10 * scores, threshold=1, note=notes.append)
    assert "one threshold" in notes[0]


@pytest.mark.parametrize(("speaker_count", "separation"), [(14, 100), (2, 1)])
def test_no_interval_is_empty(speaker_count, separation):
    trials, scores = sample_trials(speaker_count, 4, separation)
    summary = summarise(trials, scores, scores)
    for metrics in (summary, summary["difference"]):
        for name in (key.removesuffix("_low") for key in metrics if key.endswith("_low")):
            assert metrics[f"{name}_low"] < metrics[f"{name}_high"], name


def test_command_bounds_zero_errors_and_reports_same_session(tmp_path, run_command):
    trials, scores = sample_trials(separation=100)
    trials.write(tmp_path / "trials")
    trials.write_scores(tmp_path / "scores", scores)
    result = run_command("bwe", "metrics", "trials", "scores", "--json", cwd=tmp_path)
    summary = json.loads(result.stdout)
    assert (summary["targets"], summary["eer"], summary["eer_low"]) == (14, 0, 0)
    assert summary["eer_high"] == pytest.approx(100 * binomtest(0, 14).proportion_ci().high)
    assert b"14 of the 14 target trials are within one session" in result.stderr


def test_distances_get_a_hint():
    trials, scores = sample_trials()
    notes = []
    summarise(trials, scores, -scores, note=notes.append)
    (note,) = notes
    assert note.startswith("OTHER_SCORES")
    assert "negate" in note


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sign", [1, -1])
def test_infinite_scores_rank_as_extreme_scores(sign):
    trials, scores = sample_trials()
    rows = [trials.is_target.argmax(), trials.is_target.argmin()]
    scores[rows] = sign * 1000, -sign * 1000
    expected = summarise(trials, scores)
    scores[rows] *= np.inf
    actual = summarise(trials, scores)
    assert not np.isnan(list(actual.values())).any()
    for name in ("eer", "eer_high", "min_dcf", "min_cllr", "act_dcf", "miss", "false_accept"):
        assert actual[name] == pytest.approx(expected[name])
    assert actual["cllr"] == pytest.approx(expected["cllr"] if sign > 0 else np.inf)
    scores[3] = np.nan
    with pytest.raises(BweError, match=r"scores\[3\] is NaN"):
        evaluate(trials, scores)


def test_json_has_null_for_infinite_values(tmp_path, run_command):
    path = tmp_path / "trials"
    path.write_text("a b -inf target\nc d 1 target\na c -inf nontarget\nb d -inf nontarget\n")
    stdout = run_command("bwe", "metrics", "--json", path, path, path).stdout
    summary = json.loads(stdout, parse_constant=pytest.fail)
    assert summary["cllr"] is summary["other"]["cllr"] is None


@pytest.mark.parametrize(
    "function", [evaluate, summarise, likelihood_measures, quality, quality_of_paths]
)
def test_annotations_resolve(function):
    assert inspect.signature(function).parameters.keys() <= typing.get_type_hints(function).keys()
