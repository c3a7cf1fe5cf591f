"""Speech detection and its limits, on eSpeak's speech, which Silero accepts."""

import shutil

import numpy as np
import pytest
import scipy.signal

from bwe.audio import Audio, read_audio
from bwe.augment import Narrow
from bwe.features.speech import detect_speech
from bwe.forensic.plausibility import describe_implausible_speech
from bwe.forensic.speech import find_speech

pytestmark = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
SENTENCE = "I would like to transfer money between my accounts, and then order a new card."


@pytest.fixture
def speak_text(run_command, tmp_path):
    def speak_text(text, *options):
        run_command("espeak-ng", "-w", tmp_path / "speech.wav", *options, text)
        return read_audio(tmp_path / "speech.wav").resample(16000)

    return speak_text


@pytest.mark.parametrize(
    ("voice", "rate", "true_rate"), [("en", 8000, 16000), ("en+f3", 16000, 8000)]
)
def test_suggests_the_true_sample_rate(speak_text, voice, rate, true_rate):
    call = Narrow("g711")(speak_text(SENTENCE, "-v", voice))
    assert describe_implausible_speech(call, 8000) == ""
    mislabelled = Audio(call.resample(true_rate).samples, rate)
    assert f"true rate is {true_rate} Hz" in describe_implausible_speech(mislabelled, rate)


def test_rejects_speech_without_voicing(speak_text):
    # Frames of 4 ms resolve no pitch.
    *_, spectra = scipy.signal.stft(speak_text(SENTENCE).samples, nperseg=64)
    envelope = scipy.signal.convolve(abs(spectra), np.full((1, 12), 1 / 12), "same")
    phases = np.exp(2j * np.pi * np.random.default_rng(0).random(spectra.shape))
    whisper = Audio(np.float32(scipy.signal.istft(envelope * phases)[1]), 16000)
    assert "no voiced speech" in describe_implausible_speech(whisper, 16000)


def test_isolated_digits_are_speech_as_in_other_commands(speak_text):
    samples = np.concatenate([np.pad(speak_text(digit).samples, (0, 16000)) for digit in "4071952"])
    noise = np.random.default_rng(0).normal(0, 1e-3, len(samples))
    call = Narrow("gsm")(Audio(np.float32(samples + noise), 16000))
    expected = detect_speech(call).duration_seconds
    assert expected > 2
    assert find_speech(call).segments.duration_seconds == pytest.approx(expected, rel=0.1)


def test_uncertain_runs_are_speech_only_between_pauses(monkeypatch):
    def find_seconds(peak_probability, pause_gain):
        """Return the speech of four 0.5 s runs, each between pauses of 1.5 s."""
        is_run = np.tile(np.arange(64) // 16 == 1, 4)
        gains = np.repeat(np.where(is_run, 1, pause_gain), 512)
        audio = Audio(np.float32(np.random.default_rng(0).normal(0, 0.1 * gains)), 16000)
        monkeypatch.setattr(
            "bwe.forensic.speech.compute_speech_probabilities", lambda _: peak_probability * is_run
        )
        return find_speech(audio, is_synthetic=False).segments.duration_seconds

    assert find_seconds(0.9, pause_gain=0.03) == pytest.approx(2.3, abs=0.05)  # Digits.
    assert find_seconds(0.9, pause_gain=0.3) == 0  # Notes over an accompaniment.
    assert find_seconds(0.99, pause_gain=0.3) == pytest.approx(2.3, abs=0.05)  # Speech in noise.
    assert find_seconds(0.6, pause_gain=0.03) == 0  # Isolated notes.
