"""Filling the spectral gap below 4 kHz in audio that was sampled at less than 8 kHz.

The extenders derive the high band from that region, so it must not be empty.
"""

import numpy as np

from bwe.audio import NARROWBAND_RATE
from bwe.audio.blocks import apply_in_blocks, concatenate_blocks, split_blocks
from bwe.audio.spectra import (
    apply_fir_filter,
    compute_power,
    compute_rfft,
    design_band_pass,
    split_frames,
)

_NYQUIST_HZ = NARROWBAND_RATE // 2
_STEP_HZ = 250  # Carriers at its multiples repeat every 32 samples, so blocks keep their phase.
_TAPS, _MARGIN_SAMPLES = 257, 256
_GAIN = 0.5  # Speech falls by about 6 dB from one band to the next.
_FRAME_SIZE, _MAX_FRAMES = 256, 200
_WINDOW = np.blackman(_FRAME_SIZE).astype(np.float32)
_BINS_BELOW_3_KHZ, _BINS_ABOVE_3_KHZ = slice(74, 86), slice(98, 106)  # 2300–2700 and 3050–3300 Hz
_MIN_DROP_DB = 30  # A telephone channel drops by up to about 15 dB, 6 kHz sampling by 40 or more.


def find_gap_start_hz(narrowband: np.ndarray, rate: int) -> int | None:
    """Return the cutoff of 8 kHz `narrowband`, or None if it covers the telephone band.

    `rate` is the sampling rate of the original file, in Hz.
    """
    if rate >= 7000 and not _has_3_khz_cutoff(narrowband):
        return None
    passband_hz = 0.46 * min(rate, 6000)  # The passband edge of a resampler's filter.
    return int(max(passband_hz // _STEP_HZ, 2) * _STEP_HZ)


def _has_3_khz_cutoff(narrowband: np.ndarray) -> bool:
    hop_size = max(len(narrowband) // _MAX_FRAMES, 4 * _FRAME_SIZE)
    frames = split_frames(narrowband, _FRAME_SIZE, hop_size)
    windowed = concatenate_blocks(block * _WINDOW for block in split_blocks(frames, 50))
    power = compute_power(compute_rfft(windowed)).sum(axis=0)
    power_below, power_above = power[_BINS_BELOW_3_KHZ].mean(), power[_BINS_ABOVE_3_KHZ].mean()
    return bool(power_below > power_above * 10 ** (_MIN_DROP_DB / 10))


def fill_spectral_gap(narrowband: np.ndarray, start_hz: int) -> np.ndarray:
    """Fill the spectrum of 8 kHz `narrowband` above `start_hz`, with copies of the band below."""
    while start_hz < _NYQUIST_HZ:
        width_hz = min(start_hz // (2 * _STEP_HZ) * _STEP_HZ, _NYQUIST_HZ - start_hz)
        narrowband = _replicate_band(narrowband, start_hz, width_hz)
        start_hz += width_hz
    return narrowband


def _replicate_band(narrowband: np.ndarray, edge_hz: int, width_hz: int) -> np.ndarray:
    source_filter = design_band_pass(edge_hz - width_hz, edge_hz, NARROWBAND_RATE, _TAPS)
    target_filter = design_band_pass(edge_hz, edge_hz + width_hz, NARROWBAND_RATE, _TAPS)

    def process_block(block: np.ndarray) -> np.ndarray:
        band = apply_fir_filter(block, source_filter)
        carrier = 2 * _GAIN * np.cos(2 * np.pi * width_hz / NARROWBAND_RATE * np.arange(len(block)))
        modulated = band * carrier.astype(np.float32)
        return block + apply_fir_filter(modulated, target_filter)

    return apply_in_blocks(process_block, narrowband, _MARGIN_SAMPLES)
