from dataclasses import replace

import kaldi_io
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from bwe.backend import Backend, BackendSettings, Plda
from bwe.backend.adapt import adapt_plda
from bwe.backend.calibration import Calibration, compute_empirical_bounds
from bwe.backend.scorer import EmbeddingSample
from bwe.metrics.detection import compute_point_estimates

DIM = 10


def sample_speakers(speaker_count, seed, telephone=False):
    """Return 10 embeddings per speaker. `telephone` adds an offset and noise to 3 dimensions."""
    rng, labels = np.random.default_rng(seed), np.repeat(np.arange(speaker_count), 10)
    embeddings = 1.5 * rng.normal(size=(speaker_count, DIM))[labels] + rng.normal(
        size=(len(labels), DIM)
    )
    embeddings[:, :3] += telephone * rng.normal(4, 5, (len(labels), 3))
    return EmbeddingSample(embeddings, list(map(str, labels)))


@pytest.fixture(scope="module")
def backend():
    return Backend.fit(*sample_speakers(200, 0), BackendSettings())


def test_unlabelled_adaptation_matches_kaldi(tmp_path, run_command, backend):
    embeddings = sample_speakers(20, 1, telephone=True).embeddings.astype(np.float32)
    backend.write(tmp_path)
    with (tmp_path / "x.ark").open("wb") as file:
        for row, embedding in enumerate(embeddings):
            kaldi_io.write_vec_flt(file, embedding, f"u{row}")
    run_command("ivector-adapt-plda", "plda", "ark:x.ark", "adapted", cwd=tmp_path)
    actual = adapt_plda(backend.plda, embeddings.astype(float))
    reference = Plda.read(tmp_path / "adapted")
    np.testing.assert_allclose(
        actual.compute_covariances(), reference.compute_covariances(), atol=1e-5
    )
    np.testing.assert_allclose(actual.mean, reference.mean, atol=1e-6)


def test_each_adaptation_step_lowers_eer(backend):
    labelled = sample_speakers(300, 1, telephone=True)
    test = sample_speakers(60, 2, telephone=True)
    pairs = np.triu_indices(600, 1)
    baseline = replace(backend.build_scorer(), adapts_plda=True)
    unlabelled = EmbeddingSample(labelled.embeddings)
    is_target = pairs[0] // 10 == pairs[1] // 10
    eers = [
        compute_point_estimates(scorer(test.embeddings, test.embeddings, pairs), is_target)["eer"]
        for scorer in (
            baseline,
            baseline.adapt_to_samples(unlabelled, unlabelled),
            baseline.adapt_to_samples(labelled, labelled),
        )
    ]
    assert eers[2] < eers[1] < eers[0]
    assert backend.build_scorer().adapt_to_samples(unlabelled, unlabelled).plda is backend.plda


@pytest.mark.parametrize("top", [0, 7])
def test_snorm_matches_definition(backend, top):
    enrol, test, enrol_cohort, test_cohort = (
        sample_speakers(3, seed).embeddings for seed in range(4)
    )

    def score_pair(a, b):
        return backend.score(a[None], b[None], (np.zeros(1, int),) * 2)[0]

    def standardise_score(value, cohort):
        top_scores = sorted(cohort)[-top:]
        return (value - np.mean(top_scores)) / np.std(top_scores)

    raw = score_pair(enrol[4], test[9])
    expected = standardise_score(raw, [score_pair(enrol[4], c) for c in test_cohort]) / 2
    expected += standardise_score(raw, [score_pair(c, test[9]) for c in enrol_cohort]) / 2
    scorer = backend.build_scorer().add_snorm(enrol_cohort, test_cohort, top)
    assert scorer(enrol, test, (np.array([4]), np.array([9])))[0] == pytest.approx(expected)


def test_fusion_matches_scikit_learn():
    rng = np.random.default_rng(0)
    is_target = rng.random(5000) < 0.1
    scores = (rng.normal(size=(5000, 2)) + is_target[:, None] * [2, 1]) * [30, 0.1] - 5
    model = LogisticRegression(alpha=1e-9, class_weight="balanced", tol=1e-10, max_iter=10000).fit(
        scores, is_target
    )
    np.testing.assert_allclose(
        Calibration.fit(scores, is_target).compute_unbounded_llrs(scores),
        model.decision_function(scores),
        atol=5e-3,
    )


def test_calibration_of_two_gaussians_matches_analytic_llr():
    is_target = np.arange(200_000) < 50_000
    scores = np.random.default_rng(0).normal(3 * is_target, 1)
    probe_scores = np.array([0, 1.5, 3])
    np.testing.assert_allclose(
        Calibration.fit(scores, is_target)(probe_scores), 3 * probe_scores - 4.5, atol=0.05
    )


def test_empirical_bounds_follow_trial_and_error_counts():
    is_target = np.arange(1000) < 100
    np.testing.assert_allclose(
        compute_empirical_bounds(np.where(is_target, 50.0, -50), is_target),
        [-np.log(100), np.log(900)],
        atol=0.02,
    )
    # Nine false alarms at any threshold, plus the added one, bound the ratio at 901 / 10.
    llrs = np.where(is_target | (np.arange(1000) >= 991), 50.0, -50)
    assert compute_empirical_bounds(llrs, is_target)[1] == pytest.approx(
        np.log(901 / 10 * 100 / 101), abs=0.011
    )
    uninformative = Calibration.fit(np.random.default_rng(0).normal(size=1000), is_target)
    assert abs(uninformative(np.array([-99.0, 99]))).max() < 0.5
    separable = Calibration.fit(is_target + np.linspace(0, 0.1, 1000), is_target)
    assert 3 < separable(np.array([1e6]))[0] < np.log(901)
