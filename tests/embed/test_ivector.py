"""i-vectors, against Kaldi's binaries with a diagonal UBM."""

import re

import kaldi_io
import numpy as np
import pytest

from bwe.embed.networks.ivector import IVector, compute_baum_welch_stats
from bwe.embed.networks.ubm import Ubm
from bwe.embed.settings import IVectorSettings
from bwe.embed.training.ivector import train_total_variability

COMPONENT_COUNT, FEATURE_DIM, IVECTOR_DIM = 4, 5, 3
PRIOR_OFFSET = (
    1000  # Kaldi stores the means in dimension 0, which this prior makes almost constant.
)
RNG = np.random.default_rng(0)
MEANS = RNG.normal(0, 4, (COMPONENT_COUNT, FEATURE_DIM))
MATRIX = RNG.normal(0, 0.4, (COMPONENT_COUNT, FEATURE_DIM, IVECTOR_DIM))
UBM = Ubm(np.array([0.1, 0.2, 0.3, 0.4]), MEANS, RNG.uniform(0.5, 2, MEANS.shape))


def sample_features(seed, frame_count=100):
    rng = np.random.default_rng([1, seed])
    components = rng.choice(COMPONENT_COUNT, frame_count, p=UBM.weights)
    w = rng.normal(size=IVECTOR_DIM)
    noise = rng.normal(size=(frame_count, FEATURE_DIM))
    offsets = ((MATRIX @ w)[components] + noise) * np.sqrt(UBM.variances[components])
    return (MEANS[components] + offsets).astype("f")


def format_kaldi_array(array):
    rows = [" ".join(map(str, row)) for row in (array if np.ndim(array[0]) else [array])]
    return f"[ {rows[0]} ]\n" if not np.ndim(array[0]) else "[\n" + "\n".join(rows) + " ]\n"


@pytest.fixture
def kaldi_directory(tmp_path):
    with (tmp_path / "feats").open("wb") as file:
        for seed in range(5):
            kaldi_io.write_mat(file, sample_features(seed), f"c{seed}")
    fields = {
        "WEIGHTS": UBM.weights,
        "MEANS_INVVARS": MEANS / UBM.variances,
        "INV_VARS": 1 / UBM.variances,
    }
    body = "".join(f"<{name}> {format_kaldi_array(value)}" for name, value in fields.items())
    (tmp_path / "ubm").write_text(f"<DiagGMM> {body}</DiagGMM>\n")
    return tmp_path


def test_em_step_matches_gmm_global_est(kaldi_directory, run_command):
    run_command("gmm-global-acc-stats", "ubm", "ark:feats", "acc", cwd=kaldi_directory)
    run_command("gmm-global-est", "--binary=false", "ubm", "acc", "new", cwd=kaldi_directory)
    arrays = re.findall(r"\[(.*?)\]", (kaldi_directory / "new").read_text(), re.DOTALL)
    _, weights, scaled_means, precisions = (np.array(a.split(), float) for a in arrays)
    actual = UBM.run_em_step(np.vstack([sample_features(seed) for seed in range(5)]))
    np.testing.assert_allclose(actual.weights, weights, atol=1e-5)
    np.testing.assert_allclose(actual.means.ravel(), scaled_means / precisions, atol=1e-3)
    np.testing.assert_allclose(actual.variances.ravel(), 1 / precisions, rtol=1e-3)


def test_ivectors_match_ivector_extract(kaldi_directory, run_command):
    blocks = np.concatenate(
        [MEANS[..., None] / PRIOR_OFFSET, MATRIX * np.sqrt(UBM.variances)[..., None]], axis=2
    )
    triangles = (
        [np.diag(1 / variances)[n, : n + 1] for n in range(FEATURE_DIM)]
        for variances in UBM.variances
    )
    (kaldi_directory / "extractor").write_text(
        f"<IvectorExtractor> <w> [ ]\n<w_vec> {format_kaldi_array(UBM.weights)}"
        f"<M> {COMPONENT_COUNT} {''.join(map(format_kaldi_array, blocks))}"
        f"<SigmaInv> {''.join(map(format_kaldi_array, triangles))}"
        f"<IvectorOffset> {PRIOR_OFFSET} </IvectorExtractor>\n"
    )
    run_command(
        "gmm-global-get-post",
        f"--n={COMPONENT_COUNT}",
        "ubm",
        "ark:feats",
        "ark:posts",
        cwd=kaldi_directory,
    )
    run_command(
        "ivector-extract",
        "extractor",
        "ark:feats",
        "ark:posts",
        "ark:ivectors",
        cwd=kaldi_directory,
    )
    expected = np.array(
        [v[1:] for _, v in kaldi_io.read_vec_flt_ark(str(kaldi_directory / "ivectors"))]
    )
    actual = [IVector(UBM, MATRIX.astype("f"))(sample_features(seed)) for seed in range(5)]
    np.testing.assert_allclose(actual, expected, atol=5e-3)


def test_training_recovers_total_variability():
    stats = np.stack([compute_baum_welch_stats(UBM, sample_features(seed)) for seed in range(3000)])
    actual = train_total_variability(
        UBM, lambda: np.split(stats, 10), IVectorSettings(dim=IVECTOR_DIM, passes=8)
    )
    actual, expected = actual.reshape(-1, IVECTOR_DIM), MATRIX.reshape(-1, IVECTOR_DIM)
    assert np.linalg.norm(actual @ actual.T - expected @ expected.T) < 0.1 * np.linalg.norm(
        expected @ expected.T
    )
