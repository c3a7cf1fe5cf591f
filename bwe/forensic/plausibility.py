"""Detecting audio that passes the speech detector, but that no calibration of speech covers."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bwe.audio import NARROWBAND_RATE, Audio
from bwe.audio.bandwidth import has_energy_in_band
from bwe.audio.spectra import compute_power, compute_rfft, create_hann_window, split_frames

_MAX_SECONDS = 20
_PITCH_FRAME_SIZE, _MIN_LAG, _MAX_LAG = 512, 12, 220  # Pitch from 36 to 670 Hz.
_MIN_PERIODICITY = 0.29  # Whispered speech reaches 0.28, and voiced speech through GSM 0.35.
_VOICED_PERIODICITY = 0.35
# Pitch in Hz times `_measure_articulation_rate`. Halving the playback speed about halves it.
_MIN_SPEED, _MIN_SPEED_WITHOUT_TOP_BAND, _MAX_SPEED = 33, 74, 233


def describe_implausible_speech(speech: Audio, file_rate: int) -> str:
    """Return why `speech`, from a file whose header declares `file_rate`, gets no ratio; or ""."""
    excerpt = Audio(speech.samples[: _MAX_SECONDS * speech.rate], speech.rate)
    samples = excerpt.resample(NARROWBAND_RATE).samples
    periodicity, pitch_hz = _measure_pitch(samples)
    if np.median(periodicity) < _MIN_PERIODICITY:
        return "has no voiced speech, as in a whisper or in loud noise; use another recording"
    median_hz = np.median(pitch_hz[periodicity >= min(_VOICED_PERIODICITY, periodicity.max())])
    speed = median_hz * _measure_articulation_rate(samples)
    has_top_band = has_energy_in_band(excerpt, 2200, 2500)
    if (_MIN_SPEED if has_top_band else _MIN_SPEED_WITHOUT_TOP_BAND) <= speed <= _MAX_SPEED:
        return ""
    finding, factor = ("fast", 0.5) if speed > _MAX_SPEED else ("slow", 2)
    return (
        f"plays too {finding} for speech (pitch {median_hz:.0f} Hz); its header declares a sample "
        f"rate of {file_rate} Hz, so check whether the true rate is {factor * file_rate:.0f} Hz"
    )


def _measure_pitch(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the autocorrelation peak below 2 kHz, and its pitch, for the louder half of frames."""
    window = create_hann_window(_PITCH_FRAME_SIZE)
    frames = split_frames(samples, _PITCH_FRAME_SIZE, 80)
    power = compute_power(compute_rfft(frames * window, 2 * _PITCH_FRAME_SIZE))
    power = power[power.sum(axis=1) >= np.median(power.sum(axis=1))]
    envelope = sliding_window_view(np.pad(power, ((0, 0), (40, 40))), 81, axis=1) @ np.hanning(81)
    flattened = power / (envelope + 4e-3 * power.mean(axis=1, keepdims=True) + 1e-30)
    correlation = np.fft.irfft(flattened[:, :256], 2 * _PITCH_FRAME_SIZE)[:, :_MAX_LAG]
    taper = np.correlate(window, window, "full")[len(window) - 1 :][:_MAX_LAG] / (window @ window)
    correlation = (correlation / (correlation[:, :1] + 1e-30) / np.sqrt(taper))[:, _MIN_LAG:]
    return correlation.max(axis=1), NARROWBAND_RATE / (correlation.argmax(axis=1) + _MIN_LAG)


def _measure_articulation_rate(samples: np.ndarray) -> float:
    """Return the change of the 200–1700 Hz envelope in 40 ms, relative to that in 250 ms."""
    frames = split_frames(samples, 256, 40) * create_hann_window(256)
    power = compute_power(compute_rfft(frames, 512))[:, 13:109]
    basis = np.cos(np.outer(np.arange(96) + 0.5, np.arange(6)) * np.pi / 96)
    cepstra = np.log(power + 1e-2 * power.mean(axis=0) + 1e-30) @ basis
    fast, slow = (np.linalg.norm(cepstra[lag:] - cepstra[:-lag], axis=1).mean() for lag in (8, 50))
    return float(fast / slow)
