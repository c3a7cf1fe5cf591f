import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import soundfile

from bwe.audio import Audio, read_audio, write_audio
from bwe.audio.bandwidth import is_narrowband
from bwe.audio.linear_prediction import solve_levinson
from bwe.audio.spectra import apply_fir_filter


@pytest.mark.parametrize("seed", range(20))
def test_fir_filter_matches_numpy_convolve(seed):
    rng = np.random.default_rng(seed)
    samples, response = (
        rng.standard_normal(rng.integers(1, max_length)) for max_length in (5000, 900)
    )
    delay = int(rng.integers(len(response)))
    expected = np.convolve(samples, response)[delay:][: len(samples)]
    np.testing.assert_allclose(apply_fir_filter(samples, response, delay), expected, atol=1e-9)


def test_levinson_matches_toeplitz_solver():
    noise = np.random.default_rng(0).standard_normal(400)
    x = scipy.signal.lfilter([1], [1, -0.9, 0.5], noise)
    lags = np.correlate(x, x, "full")[399:412]
    polynomial, error = solve_levinson(lags[None])
    expected = scipy.linalg.solve_toeplitz(lags[:-1], -lags[1:])
    np.testing.assert_allclose(polynomial[0, 1:], expected, atol=1e-4)
    assert error[0] == pytest.approx(lags[0] + expected @ lags[1:], rel=1e-4)


def test_resampling_matches_sox(tmp_path, speech, run_command):
    write_audio(tmp_path / "a.wav", speech)
    run_command("sox", "-D", tmp_path / "a.wav", "-r", 8000, tmp_path / "b.wav")
    difference = read_audio(tmp_path / "b.wav").samples - speech.resample(8000).samples
    assert difference.std() < 0.03 * speech.samples.std()  # Only above 3.6 kHz do they differ.


@pytest.mark.parametrize("rate", [16000, 44100, 48000])
@pytest.mark.parametrize("gain", [1, 0.02])
def test_narrowband_detection_ignores_rate_and_gain(speech, narrowband_speech, rate, gain):
    def scale_and_resample(audio):
        return Audio(audio.samples * gain, audio.rate).resample(rate).quantise()

    assert is_narrowband(scale_and_resample(narrowband_speech))
    assert not is_narrowband(scale_and_resample(speech))


def test_stationary_noise_floor_is_not_wideband(narrowband_speech):
    upsampled = narrowband_speech.resample(16000).samples
    noise = (
        np.random.default_rng(0).standard_normal(len(upsampled), np.float32) * upsampled.std() / 50
    )
    assert is_narrowband(Audio(upsampled + noise, 16000))


def test_companding_noise_is_not_wideband(tmp_path, speech, narrowband_speech):
    for audio in (narrowband_speech, speech):
        soundfile.write(tmp_path / "a.wav", 4 * audio.resample(16000).samples, 16000, "ULAW")
        assert is_narrowband(read_audio(tmp_path / "a.wav")) == (audio is narrowband_speech)
