"""Synthetic speech from a source-filter model, so that the recipe runs without a download.

Speakers differ in pitch, vocal tract length, vowels, and formants and fricatives above 4 kHz.
Each session perturbs these slightly, and has its own microphone response, level and noise.
"""

from dataclasses import dataclass

import numpy as np

from bwe.audio import WIDEBAND_RATE, Audio
from bwe.audio.signal import compute_mean_power
from bwe.audio.spectra import compute_rfft, create_hann_window, overlap_add, split_centred_frames
from bwe.util.options import get_field_types, validate_option

_FFT_SIZE, _HOP = 512, 128
_FREQUENCIES_HZ = np.fft.rfftfreq(_FFT_SIZE, 1 / WIDEBAND_RATE)
_VOWEL_FORMANTS_HZ = np.array(
    [
        [290, 2250, 2950],
        [420, 1950, 2600],
        [640, 1720, 2450],
        [720, 1150, 2500],
        [540, 880, 2450],
        [330, 900, 2300],
        [500, 1400, 2400],
    ]
)
_UPPER_FORMANTS_HZ = np.array([3500, 4500, 5500, 6600])
_FRICATIVE_PEAKS_HZ = np.array([[2900, 4400], [4800, 6500], [5600, 7100]])


@dataclass(frozen=True)
class DemoSettings:
    """The options of egs/demo/conf/demo.conf."""

    train_speakers: int = 100
    dev_speakers: int = 12
    eval_speakers: int = 30
    sessions: int = 3
    clips: int = 3
    seconds: float = 2.5

    def __post_init__(self) -> None:
        for name in get_field_types(type(self)):
            min_value = 1 if name in ("clips", "seconds") else 2
            validate_option(
                min_value <= getattr(self, name) <= 10000, name, f"from {min_value} to 10000"
            )


def _compute_resonances_db(
    centres_hz: np.ndarray, heights_db: np.ndarray, widths_hz: np.ndarray
) -> np.ndarray:
    """Return resonances in dB at each FFT bin, summed over the last axis of the arguments."""
    offsets = (_FREQUENCIES_HZ - centres_hz[..., None]) / widths_hz[..., None]
    return (heights_db[..., None] / (1 + offsets**2)).sum(axis=-2)


def synthesise_clip(
    speaker_index: int, session_index: int, clip_index: int, seconds: float
) -> Audio:
    """Return a 16 kHz clip of `seconds` duration. The three indices seed the random generators."""
    speaker_rng, session_rng, clip_rng = (
        np.random.default_rng([len(key), *key])
        for key in (
            [speaker_index],
            [speaker_index, session_index],
            [speaker_index, session_index, clip_index],
        )
    )

    def sample_factor(log_std: float, *shape: int) -> np.ndarray:
        """Sample a log-normal factor near 1 for the speaker, with a per-session perturbation."""
        offset = speaker_rng.standard_normal(shape) + 0.3 * session_rng.standard_normal(shape)
        return np.exp(log_std * offset)

    tract_scale, pitch_hz = sample_factor(0.05), 150 * sample_factor(0.25)
    lower_formants_hz = _VOWEL_FORMANTS_HZ * sample_factor(0.04, 7, 3)
    upper_formants_hz = _UPPER_FORMANTS_HZ * sample_factor(0.05, 7, 4)
    formants_hz = np.hstack([lower_formants_hz, upper_formants_hz]) * tract_scale
    vowels_db = _compute_resonances_db(
        formants_hz, 17 * sample_factor(0.15, 1, 7), 90 + formants_hz / 35
    )
    vowels_db -= 8 * sample_factor(0.1) * np.log2(1 + _FREQUENCIES_HZ / 500)
    peaks_hz = _FRICATIVE_PEAKS_HZ * sample_factor(0.07, 3, 2) * tract_scale
    fricatives_db = (
        _compute_resonances_db(peaks_hz, 20 * sample_factor(0.15, 3, 2), peaks_hz / 9) - 30
    )
    silence_db = np.full_like(_FREQUENCIES_HZ, -70)
    envelopes_db = np.vstack([vowels_db, fricatives_db, silence_db])

    sample_count = round(seconds * WIDEBAND_RATE)
    frame_count = -(-sample_count // _HOP) + 1
    phones = clip_rng.choice(11, frame_count, p=[0.1] * 7 + [0.07] * 3 + [0.09])
    phones = np.repeat(phones, clip_rng.integers(7, 18, frame_count))[:frame_count]
    phone_weights = np.eye(11)[phones]
    phone_weights = np.mean([np.roll(phone_weights, lag, axis=0) for lag in range(-2, 3)], axis=0)
    voicing = phone_weights[:, :7].sum(axis=1, keepdims=True)

    pitch_knots = np.exp(0.08 * clip_rng.standard_normal(round(4 * seconds) + 2))
    f0_hz = pitch_hz * np.interp(
        np.linspace(0, len(pitch_knots) - 1, sample_count), range(len(pitch_knots)), pitch_knots
    )
    cycles = np.floor(np.cumsum(f0_hz) / WIDEBAND_RATE)
    pulses = np.diff(cycles, prepend=0) * np.sqrt(WIDEBAND_RATE / f0_hz)
    pulse_spectra, noise_spectra = (
        compute_rfft(split_centred_frames(source, _FFT_SIZE, _HOP) * create_hann_window(_FFT_SIZE))
        for source in (pulses - pulses.mean(), clip_rng.standard_normal(sample_count))
    )
    excitation = (
        voicing * pulse_spectra
        + (1 - voicing + 0.3 * sample_factor(0.3) * _FREQUENCIES_HZ / 4000) * noise_spectra
    )
    microphone_db = _compute_resonances_db(
        session_rng.uniform(200, 7800, 5), session_rng.normal(0, 3, 5), np.full(5, 900)
    )
    frames = np.fft.irfft(excitation * 10 ** ((phone_weights @ envelopes_db + microphone_db) / 20))
    speech = overlap_add(frames * create_hann_window(_FFT_SIZE), _HOP)
    speech = speech[_FFT_SIZE // 2 :][:sample_count]
    noise = clip_rng.normal(0, 10 ** -session_rng.uniform(1.6, 2.2), sample_count)
    speech = speech / np.sqrt(compute_mean_power(speech)) + noise
    return Audio((speech * session_rng.uniform(0.02, 0.07)).astype(np.float32), WIDEBAND_RATE)
