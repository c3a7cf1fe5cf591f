import kaldi_io
import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from bwe.backend import Backend, BackendSettings, Plda
from bwe.backend.scatter import ScatterStatistics


def sample_speakers(speaker_count, clip_count=8, dim=12, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(speaker_count), clip_count)
    embeddings = rng.normal(size=(speaker_count, dim))[labels] * np.linspace(2, 0.3, dim)
    mixing = np.eye(dim) + np.random.default_rng(99).normal(0, 0.5 / np.sqrt(dim), (dim, dim))
    return (embeddings + rng.normal(size=embeddings.shape)) @ mixing + 3, labels


def list_all_pairs(row_count, column_count):
    return tuple(np.indices((row_count, column_count)).reshape(2, -1))


def write_embeddings(path, embeddings):
    with path.open("wb") as file:
        for row, embedding in enumerate(embeddings):
            kaldi_io.write_vec_flt(file, embedding.astype(np.float32), f"u{row:04}")


@pytest.mark.parametrize("counts", [[1, 1, 1], [1, 3, 7]])
def test_scores_match_kaldi_scoring_pipeline(tmp_path, run_command, counts):
    backend = Backend.fit(*sample_speakers(40), BackendSettings(lda_dim=8))
    backend.write(tmp_path)
    embeddings, pairs = sample_speakers(3, seed=1)[0], list_all_pairs(3, 24)
    write_embeddings(tmp_path / "x.ark", embeddings)
    (tmp_path / "counts").write_text("".join(f"u{row:04} {n}\n" for row, n in enumerate(counts)))
    (tmp_path / "trials").write_text(
        "".join(f"u{e:04} u{t:04}\n" for e, t in zip(*pairs, strict=True))
    )
    enrol, test = (
        f"ark:copy-vector ark:{name} ark:- | ivector-subtract-global-mean mean.vec ark:- ark:- | "
        "transform-vec transform.mat ark:- ark:- | ivector-normalize-length ark:- ark:- |"
        for name in ("e.ark", "x.ark")
    )
    write_embeddings(tmp_path / "e.ark", embeddings[:3])
    args = "--num-utts=ark:counts", "plda", enrol, test, "trials", "-"
    result = run_command("ivector-plda-scoring", *args, cwd=tmp_path)
    expected = [float(line.split()[2]) for line in result.stdout.splitlines()]
    actual = Backend.read(tmp_path).score(
        embeddings[:3], embeddings, pairs, counts=np.array(counts)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_training_matches_ivector_compute_plda(tmp_path, run_command):
    embeddings, labels = sample_speakers(60)
    mask = np.random.default_rng(0).random(len(labels)) < 0.8  # Unequal clip counts.
    embeddings, labels = embeddings[mask], labels[mask]
    write_embeddings(tmp_path / "x.ark", embeddings)
    lines = [
        f"s{s} " + " ".join(f"u{r:04}" for r in np.flatnonzero(labels == s)) for s in range(60)
    ]
    (tmp_path / "spk2utt").write_text("\n".join(lines) + "\n")
    run_command("ivector-compute-plda", "ark:spk2utt", "ark:x.ark", "plda", cwd=tmp_path)
    actual = Plda.fit(ScatterStatistics.from_embeddings(embeddings, labels))
    reference = Plda.read(tmp_path / "plda")
    np.testing.assert_allclose(actual.psi, reference.psi, rtol=1e-4)
    np.testing.assert_allclose(actual.mean, reference.mean, atol=1e-5)
    np.testing.assert_allclose(abs(actual.transform), abs(reference.transform), atol=1e-3)


def test_plda_score_matches_gaussian_log_likelihood_ratio():
    psi = np.array([4, 0.5])
    e, t = np.sqrt(1 + psi) * [1, -1], np.sqrt(1 + psi) * [1, 1]  # Already of the expected length.
    covariance = np.block([[np.diag(1 + psi), np.diag(psi)], [np.diag(psi), np.diag(1 + psi)]])
    joint = np.concatenate([e, t])
    target = multivariate_normal(cov=covariance)
    nontarget = multivariate_normal(cov=np.diag(np.diag(covariance)))
    expected = target.logpdf(joint) - nontarget.logpdf(joint)
    a, b = Plda(np.zeros(2), np.eye(2), psi).compute_factors(e[None], np.ones(1), t[None])
    assert a[0] @ b[0] == pytest.approx(expected)


def test_lda_matches_scikit_learn():
    embeddings, labels = sample_speakers(40)
    settings = BackendSettings(lda_dim=4, lda_prior_speakers=0)
    actual = Backend.fit(embeddings, labels, settings).lda[:, :-1]
    reference = (
        LinearDiscriminantAnalysis(solver="eigen").fit(embeddings, labels).scalings_[:, :4].T
    )
    np.testing.assert_allclose(abs(actual), abs(reference), atol=1e-6)


def test_separates_speakers_with_few_training_speakers_and_constant_dimension():
    (train, labels) = sample_speakers(5, dim=200)
    (test, test_labels) = sample_speakers(30, 4, dim=200, seed=1)
    train[:, 7] = test[:, 7] = 1
    backend = Backend.fit(train, labels, BackendSettings(lda_dim=150))
    pairs = list_all_pairs(120, 120)
    is_target, is_distinct = test_labels[pairs[0]] == test_labels[pairs[1]], pairs[0] != pairs[1]
    scores = backend.score(test, test, pairs)
    assert np.isfinite(scores).all()
    assert np.percentile(scores[is_target & is_distinct], 2) > np.percentile(scores[~is_target], 98)


def test_sparse_recentred_scores_match_dense_scores():
    backend = Backend.fit(*sample_speakers(40), BackendSettings())
    embeddings = sample_speakers(20, seed=1)[0]
    dense, rows = backend.score(embeddings, embeddings, list_all_pairs(160, 160)), np.arange(160)
    means = backend.mean + 5, backend.mean - 2
    sparse = backend.score(embeddings + 5, embeddings - 2, (rows, rows[::-1]), means=means)
    np.testing.assert_allclose(sparse, dense.reshape(160, 160)[rows, rows[::-1]], atol=1e-9)
