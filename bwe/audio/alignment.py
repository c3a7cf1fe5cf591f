"""Estimation and removal of the delay of a codec or a filter."""

import numpy as np

from bwe.audio.blocks import pad_samples
from bwe.audio.signal import WIDEBAND_RATE, Audio
from bwe.audio.spectra import compute_rfft

MAX_DELAY_SECONDS = 0.15
"""Upper bound on a codec's delay and padding."""


def estimate_delay(
    reference: Audio, processed: Audio, max_delay_seconds: float = MAX_DELAY_SECONDS
) -> int:
    """Return the delay of `processed` behind `reference`, in samples at 16 kHz.

    The delay is 0 if the cross-correlation of the first 60 s has no clear peak.
    """
    x, y = (
        Audio(audio.samples[: 60 * audio.rate], audio.rate).resample(WIDEBAND_RATE).samples
        for audio in (reference, processed)
    )
    max_lag = round(max_delay_seconds * WIDEBAND_RATE)
    fft_size = 1 << (max(len(x), len(y)) + 2 * max_lag).bit_length()
    cross_spectrum = compute_rfft(y, fft_size) * compute_rfft(x, fft_size).conj()
    correlation = abs(np.roll(np.fft.irfft(cross_spectrum), max_lag)[: 2 * max_lag])
    min_peak = max(1.1 * correlation[max_lag], 0.5 * np.sqrt((x @ x) * (y @ y)))
    return int(correlation.argmax()) - max_lag if correlation.max() > min_peak else 0


def remove_delay(samples: np.ndarray, delay_samples: int) -> np.ndarray:
    """Shift `samples` earlier by `delay_samples` (later if negative), keeping the length."""
    start, left_padding = max(delay_samples, 0), max(-delay_samples, 0)
    return pad_samples(samples[start:], left_padding, start, "constant")[: len(samples)]
