import numpy as np
import onnxruntime
import pytest
import scipy.signal
import scipy.stats
import torch
from click.testing import CliRunner

from bwe.audio.linear_prediction import fit_high_band_lpc
from bwe.augment import Narrow, NoiseCorpus
from bwe.cli import bwe
from bwe.errors import BweError
from bwe.extend import extend
from bwe.extend.cvae.model import CvaeModel
from bwe.extend.cvae.settings import REDUCERS, CvaeSettings
from bwe.extend.cvae.train import TrainingFrames, train_reducer, train_regression
from bwe.extend.examples import PairSampler
from bwe.extend.neural import Neural
from bwe.extend.neural.layers import compute_istft, compute_stft
from bwe.extend.neural.low_band import regenerate_pitch_harmonics
from bwe.extend.neural.network import load_network
from bwe.extend.neural.runtime import load_model
from bwe.metrics.quality import compute_high_band_distances, compute_lsd
from bwe.models.losses import FrozenExtractors
from bwe.recipe.corpora.demo import synthesise_clip


def test_gmm_regression_matches_closed_form():
    rng = np.random.default_rng(0)
    factors, means, weights = rng.normal(size=(3, 5, 5)), rng.normal(size=(3, 5)), [0.5, 0.3, 0.2]
    covariances, x = factors @ factors.mT + np.eye(5), rng.normal(size=2)
    posterior, expected = [], []
    for weight, m, c in zip(weights, means, covariances, strict=True):
        posterior.append(weight * scipy.stats.multivariate_normal(m[:2], c[:2, :2]).pdf(x))
        expected.append(m[2:] + c[2:, :2] @ np.linalg.solve(c[:2, :2], x - m[:2]))
    model = CvaeModel(CvaeSettings(dim=2), [], np.array(weights), means, covariances)
    np.testing.assert_allclose(
        model.regress_targets(x[None])[0], np.average(expected, 0, posterior)
    )


@pytest.fixture(scope="module")
def frames():
    clips = [synthesise_clip(speaker, 0, 0, 3).to_pcm16() for speaker in range(1, 31)]
    return TrainingFrames(PairSampler(clips, NoiseCorpus({}), 0), CvaeSettings(chunks=60))


@pytest.mark.parametrize("reducer", REDUCERS)
def test_each_reducer_has_lower_high_band_lsd_than_shift(
    tmp_path, frames, speech, narrowband_speech, reducer
):
    settings = CvaeSettings(reducer, mvn=reducer == "ssae", steps=100, hidden=32, components=4)
    model = train_regression(frames, train_reducer(frames, settings), settings, [speech])
    model.save(tmp_path / "model")
    output = extend(*narrowband_speech, "cvae", cvae_model=str(tmp_path / "model"))
    learned, blind = (
        compute_high_band_distances(speech.samples, y)
        for y in (output, extend(*narrowband_speech, "shift"))
    )
    assert learned["hb_lsd_db"] < 0.8 * blind["hb_lsd_db"]
    # The synthesised energy matches the prediction, which was calibrated on `speech`.
    error = np.log(fit_high_band_lpc(output)[1] / fit_high_band_lpc(speech.samples)[1])
    assert abs(error.mean()) < 0.7


@pytest.mark.parametrize("length", [1, 160, 1001])
def test_stft_matches_fft_and_istft_inverts_it(length):
    waves = torch.randn(2, length, generator=torch.Generator().manual_seed(length))
    spectra = compute_stft(waves, 241)
    expected = np.fft.rfft(
        np.pad(waves[0], (320, 160))[:480] * scipy.signal.get_window("hann", 480)
    )
    np.testing.assert_allclose(spectra[0, 0], [expected.real, expected.imag], atol=1e-4)
    np.testing.assert_allclose(compute_istft(spectra, 241)[:, :length], waves, atol=1e-5)


@pytest.mark.parametrize("pitch_hz", [100, 133, 233])
def test_regenerates_fundamental_from_harmonics(pitch_hz):
    seconds = np.arange(16000) / 16000
    harmonics = sum(np.cos(2 * np.pi * hz * seconds) for hz in range(3 * pitch_hz, 3400, pitch_hz))
    output = regenerate_pitch_harmonics(
        compute_stft(torch.tensor(harmonics, dtype=torch.float32)[None])
    )
    low_band_power = output[0, 50].square().sum(0)[: round(1.5 * pitch_hz * 0.03)]
    assert low_band_power.argmax() == round(pitch_hz * 0.03)


def test_exported_and_runtime_graphs_match_pytorch_network(tmp_path, narrowband_speech):
    onnx_path = tmp_path / "neural.onnx"
    assert CliRunner().invoke(bwe, ["export-extender", str(onnx_path)]).exit_code == 0
    upsampled = narrowband_speech.resample(16000).samples[:-3]
    (exported,) = onnxruntime.InferenceSession(onnx_path).run(
        None, {"samples": np.stack([upsampled, upsampled])}
    )
    network, runtime_model = (
        load(*Neural().list_model_paths()) for load in (load_network, load_model)
    )
    np.testing.assert_allclose(exported[1], network.extend_block(upsampled, 0), atol=1e-5)
    np.testing.assert_allclose(
        runtime_model(upsampled, 333), network.extend_block(upsampled, 333), atol=1e-5
    )


def test_neural_extension_does_not_import_pytorch(run_command):
    expression = "bwe.extend.extend(numpy.sin(numpy.arange(8000) ** 2) / 9, 8000)"
    run_command(
        "python",
        "-c",
        f"import sys, numpy, bwe.extend; {expression}; assert 'torch' not in sys.modules",
    )


def test_fine_tuning_improves_embedding_cosine_and_lsd(tmp_path, work_dir, run_command):
    model = tmp_path / "new/tuned.safetensors"
    options = ["--start-from", "shipped", "--steps", 100, "--batch-size", 8, "--seconds", 1.5]
    # On synthetic speakers, the spectral loss would dominate at the default weights.
    options += ["--embedding-weight", 20, "--neighbours", 1, "--learning-rate", 0.003]
    run_command(
        "bwe", "train-extender", "--system", work_dir, *options, work_dir / "data/train", model
    )
    clips = [synthesise_clip(speaker, 0, 0, 2).quantise() for speaker in range(500, 510)]
    extractors = FrozenExtractors([work_dir])

    def evaluate_extender(**settings):
        outputs = [extend(*Narrow()(clip), "neural", **settings) for clip in clips]
        a, b = (
            extractors(torch.tensor(np.array(w)), [0])[0][1]
            for w in (outputs, [c.samples for c in clips])
        )
        distances = [compute_lsd(c.samples, m) for c, m in zip(clips, outputs, strict=True)]
        return torch.linalg.vecdot(a, b).mean(), np.mean(distances)

    cosine_before, lsd_before = evaluate_extender()
    cosine_after, lsd_after = evaluate_extender(neural_model=str(model))
    assert cosine_after > cosine_before
    assert lsd_after < lsd_before
    assert [path.name for path in model.parent.iterdir()] == [model.name]


def test_rejects_narrowband_training_data(tmp_path, data_dir, expect_error):
    assert "nothing above 4 kHz" in expect_error(
        "bwe", "train-extender", data_dir, tmp_path / "model"
    )


def test_rejects_model_file_of_other_method(repo_root, narrowband_speech):
    with pytest.raises(BweError, match="pass a neural file"):
        extend(
            *narrowband_speech,
            "neural",
            neural_model=str(repo_root / "bwe/extend/weights/cvae.safetensors"),
        )
