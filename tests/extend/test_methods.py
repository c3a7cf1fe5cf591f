import numpy as np
import pytest
import scipy.signal

from bwe.audio import Audio
from bwe.audio.signal import compute_active_level
from bwe.audio.spectra import power_spectra
from bwe.augment import Narrow
from bwe.extend import METHODS, extend
from bwe.metrics.quality import compute_lsd

EXTENDERS = [method for method in METHODS if method != "up"]


def filter_band(samples, low_hz, high_hz):
    spectrum = np.fft.rfft(samples * scipy.signal.windows.tukey(len(samples), 0.05))
    hz = np.fft.rfftfreq(len(samples), 1 / 16000)
    return np.fft.irfft(spectrum * ((low_hz <= hz) & (hz < high_hz)))


@pytest.mark.parametrize("method", EXTENDERS)
def test_preserves_low_band_and_adds_high_band(speech, narrowband_speech, method):
    upsampled = extend(narrowband_speech.samples, 8000, "up")
    output = extend(narrowband_speech.samples, 8000, method)
    low_hz, high_hz = {"neural": (550, 3000), "neural_high": (0, 3400)}.get(method, (0, 3800))
    assert filter_band(output - upsampled, low_hz, high_hz).std() < 1e-3 * upsampled.std()
    assert (
        filter_band(output - speech.samples, low_hz, min(high_hz, 3400)).std()
        < 2e-3 * upsampled.std()
    )
    assert compute_lsd(speech.samples, output) < 0.6 * compute_lsd(speech.samples, upsampled)


def test_neural_restores_band_below_300_hz(speech):
    call, errors = Narrow("g711")(speech), {}
    for method in ("up", "neural"):
        actual, reference = (
            power_spectra(x, 512, 256) for x in (extend(*call, method), speech.samples)
        )
        voiced = reference[:, 3:9].sum(axis=1) > np.median(
            reference[:, 3:9].sum(axis=1)
        )  # 90–250 Hz
        errors[method] = abs(np.log10(actual[voiced, 3:9] / reference[voiced, 3:9])).mean()
    assert errors["neural"] < errors["up"] / 2


@pytest.mark.parametrize("method", EXTENDERS)
def test_output_scales_with_input(narrowband_speech, method):
    loud, quiet = (
        extend(narrowband_speech.samples * gain, 8000, method) / gain for gain in (4, 1 / 256)
    )
    assert (loud - quiet).std() < 1e-3 * filter_band(loud, 4000, 8000).std()


@pytest.mark.parametrize("method", EXTENDERS)
def test_high_band_is_aligned_and_silence_stays_silent(narrowband_speech, method):
    burst = np.pad(narrowband_speech.samples[:8000], 8000)
    high_band = filter_band(extend(burst, 8000, method), 4200, 8000)
    outside = np.concatenate([high_band[: 16000 - 480], high_band[32000 + 480 :]])
    assert outside.std() < 0.1 * high_band[16000:32000].std()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("length", [1, 79, 80, 801])
def test_output_has_twice_input_length(narrowband_speech, method, length):
    for samples in (narrowband_speech.samples[4000:][:length], np.zeros(length), np.ones(length)):
        output = extend(samples, 8000, method)
        assert output.shape == (2 * length,)
        assert np.isfinite(output).all()
        assert output.any() == samples.any()


@pytest.mark.parametrize("method", METHODS)
def test_wideband_audio_is_unchanged(speech, method):
    np.testing.assert_array_equal(extend(speech.samples, 16000, method), speech.samples)


@pytest.mark.parametrize("method", EXTENDERS)
def test_extends_narrowband_audio_stored_at_48_khz(narrowband_speech, method):
    from_48k = extend(narrowband_speech.resample(48000).quantise().samples, 48000, method)
    from_8k = extend(narrowband_speech.samples, 8000, method)
    assert len(from_48k) == len(from_8k)
    assert filter_band(from_48k, 4500, 7000).std() == pytest.approx(
        filter_band(from_8k, 4500, 7000).std(), rel=0.2
    )


def test_shift_moves_tone_by_4_khz():
    tone = np.sin(2 * np.pi * 700 * np.arange(8000) / 8000) / 4
    spectrum = abs(np.fft.rfft(extend(tone, 8000, "shift", shift_gain_db=-20)))
    assert spectrum[4700] / spectrum[700] == pytest.approx(0.1, rel=0.01)
    assert spectrum[3300] / spectrum[700] < 1e-3


def test_nbwe_matches_fourier_series():
    # sgn(sin x)·sin²x has a third harmonic of amplitude 8 / (15π).
    tone = np.sin(2 * np.pi * 1710 * np.arange(8000) / 8000) / 4
    gain = 10 ** (-56 / 20) / compute_active_level(Audio(tone, 8000))
    output = extend(tone, 8000, "nbwe", alpha=2, beta=30, limit=1)
    expected = 8 / (15 * np.pi) * 30 * gain / 16
    assert abs(np.fft.rfft(output))[3 * 1710] / 8000 == pytest.approx(expected, rel=0.01)


def test_lpas_stretches_spectral_envelope():
    pole = 0.95 * np.exp(2j * np.pi * 2800 / 8000)
    noise = np.random.default_rng(0).normal(0, 0.01, 40000)
    output = extend(scipy.signal.lfilter([1], np.poly([pole, pole.conj()]), noise), 8000, "lpas")
    hz, spectrum = scipy.signal.welch(output, 16000)
    assert hz[hz > 4200][spectrum[hz > 4200].argmax()] == pytest.approx(5600, abs=130)


def test_neural_high_band_level_is_continuous_across_blocks(narrowband_speech):
    repeated = np.tile(narrowband_speech.samples, 7)  # Spans three blocks.
    levels = (
        filter_band(extend(repeated, 8000, "neural"), 4200, 8000)
        .reshape(7, -1, 4000)
        .std(axis=2)[1:-1]
    )
    np.testing.assert_allclose(20 * np.log10(levels / levels.mean(axis=0)), 0, atol=3)


def test_lpas_output_is_independent_of_block_size(narrowband_speech, monkeypatch):
    expected = extend(*narrowband_speech, "lpas")
    monkeypatch.setattr("bwe.extend.lpas._BLOCK_SAMPLES", 3000)
    np.testing.assert_allclose(extend(*narrowband_speech, "lpas"), expected, atol=1e-6)
