"""Acoustic features that distortions change, and that vary little between speakers.

They test whether a set in a simulated condition resembles the case's recording in ways that
`RecordingCondition` does not describe.
"""

import numpy as np

from bwe.audio import NARROWBAND_RATE, Audio
from bwe.audio.spectra import compute_power, compute_rfft, create_hann_window, split_frames

ACOUSTIC_FEATURES = {
    "low end": "a filter",
    "low middle": "a filter",
    "high end": "a filter",
    "dynamic range": "noise or compression",
    "fast modulation": "fading or lost packets",
    "decay": "reverberation",
    "structure of the pauses": "music, hum or a codec",
    "steady lines": "music or hum",
    "persistence": "reverberation, echo or music",
    "peakiness": "overload",
}
"""Each feature, and the distortion that commonly changes it."""
_FRAME, _HOP = 256, 80  # 32 ms, every 10 ms
_BAND_BINS = [3, 8, 16, 32, 56, 84]  # Where six bands start. The last ends at 3400 Hz.
_LAST_BIN = 109
_MAX_SECONDS = 60


def compute_acoustic_features(speech: Audio) -> np.ndarray:
    """Return a level-independent value for each of `ACOUSTIC_FEATURES`, from 100–3400 Hz."""
    excerpt = Audio(speech.samples[: _MAX_SECONDS * speech.rate], speech.rate)
    frames = split_frames(excerpt.resample(NARROWBAND_RATE).samples, _FRAME, _HOP).astype(float)
    power = compute_power(compute_rfft(frames * create_hann_window(_FRAME)))[:, :_LAST_BIN]
    power += 1e-7 * power.mean() + 1e-30
    bands = np.add.reduceat(power, _BAND_BINS, axis=1)
    levels, total = 10 * np.log10(bands), bands.sum(axis=1)
    relative_db = 10 * np.log10(bands.mean(axis=0) / total.mean())
    is_loud, is_quiet = total >= np.median(total), total <= np.percentile(total, 30)

    spectra = 10 * np.log10(power[:, 10:106])
    fine_structure = (
        spectra[:, 2:-2] - (spectra[:, :-4] + spectra[:, 4:]) / 2
    )  # Harmonics, lines and holes
    unit = fine_structure / (np.linalg.norm(fine_structure, axis=1, keepdims=True) + 1e-9)
    envelope = levels[:, 1:].mean(axis=1)
    squares = frames[is_loud] ** 2
    values = {
        "low end": relative_db[0],
        "low middle": relative_db[1],
        "high end": relative_db[-1],
        "dynamic range": np.ptp(np.percentile(levels[:, 2:4], [10, 90], axis=0), axis=0).mean(),
        "fast modulation": _compute_modulation_db(levels, 8, 16)
        - _compute_modulation_db(levels, 2, 8),
        "decay": np.log(max(np.percentile(envelope[:-3] - envelope[3:], 97), 0.1)),
        "structure of the pauses": fine_structure[total <= np.median(total)].std(),
        "steady lines": np.log(np.median(fine_structure[is_quiet], axis=0).std() + 1e-3),
        "persistence": np.vecdot(unit[8:], unit[:-8]).mean(),
        "peakiness": np.log(
            np.median((squares**2).mean(1) / (squares.mean(1) ** 2 + 1e-30)) + 1e-3
        ),
    }
    return np.array([values[name] for name in ACOUSTIC_FEATURES], np.float32)


def _compute_modulation_db(levels: np.ndarray, low_hz: float, high_hz: float) -> float:
    """Return the power of the band levels' modulation from `low_hz` to `high_hz`."""
    changes = levels[:, 1:] - levels[:, 1:].mean(axis=0)
    power = compute_power(np.fft.rfft(changes, axis=0)).mean(axis=1)
    hz = np.fft.rfftfreq(len(levels), _HOP / NARROWBAND_RATE)
    return float(10 * np.log10(power[(low_hz <= hz) & (hz < high_hz)].sum() + 1e-9))
