"""Framing, short-time spectra and FIR filters. Only NumPy is used, as SciPy is slow to import."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import as_strided

from bwe.audio.blocks import apply_in_blocks


def split_frames(samples: np.ndarray, frame_size: int, hop: int) -> np.ndarray:
    """Return a read-only view of all complete frames, shaped (frames, frame_size)."""
    frame_count = max((len(samples) - frame_size) // hop + 1, 0)
    stride = samples.strides[0]
    return as_strided(samples, (frame_count, frame_size), (hop * stride, stride), writeable=False)


@cache
def create_hann_window(size: int) -> np.ndarray:
    """Return the periodic Hann window."""
    return np.hanning(size + 1)[:-1].astype(np.float32)


def compute_rfft(frames: np.ndarray, fft_size: int | None = None) -> np.ndarray:
    """Return the unscaled FFT of the last axis, in the precision of `frames`."""
    # With the default norm NumPy uses its double-precision loop, which takes 3 times as long.
    spectrum = np.fft.rfft(frames, fft_size, norm="forward")
    spectrum *= fft_size or frames.shape[-1]
    return spectrum


def compute_power(spectrum: np.ndarray) -> np.ndarray:
    """Return the power of each bin."""
    return np.square(spectrum.real) + np.square(spectrum.imag)


def split_centred_frames(samples: np.ndarray, frame_size: int, hop: int) -> np.ndarray:
    """Return frames centred on samples 0, hop, 2·hop…, shaped (frames, frame_size).

    The last centre is at or beyond the end of `samples`, which is zero-padded.
    """
    padding = frame_size // 2, frame_size // 2 + -len(samples) % hop
    return split_frames(np.pad(samples, padding), frame_size, hop)


def power_spectra(samples: np.ndarray, size: int, hop: int) -> np.ndarray:
    """Return Hann-windowed power spectra, shaped (frames, size / 2 + 1)."""
    frames = split_centred_frames(samples, size, hop)
    return compute_power(compute_rfft(frames * create_hann_window(size)))


def overlap_add(frames: np.ndarray, hop: int) -> np.ndarray:
    """Overlap-add `frames`, shaped (frames, frame size). `hop` must divide the frame size."""
    frame_count, hops_per_frame = len(frames), frames.shape[1] // hop
    output = np.zeros((frame_count + hops_per_frame - 1, hop), frames.dtype)
    for index in range(hops_per_frame):
        output[index : index + frame_count] += frames[:, index * hop : (index + 1) * hop]
    return output.ravel()


@cache
def design_band_pass(low_hz: float, high_hz: float, rate: int, tap_count: int) -> np.ndarray:
    """Return a linear-phase Kaiser FIR filter: -6 dB at the band edges, -80 dB in the stop band.

    Each transition band is about 5 · rate / tap_count Hz wide. `tap_count` must be odd.
    """
    n = np.arange(tap_count) - tap_count // 2
    low, high = 2 * low_hz / rate, 2 * high_hz / rate
    ideal_response = high * np.sinc(high * n) - low * np.sinc(low * n)
    return (ideal_response * np.kaiser(tap_count, 7.86)).astype(np.float32)


def apply_fir_filter(
    samples: np.ndarray, impulse_response: np.ndarray, delay_samples: int | None = None
) -> np.ndarray:
    """Filter by overlap-save, keeping the length. `delay_samples` defaults to the middle tap."""
    lag = len(impulse_response) // 2 if delay_samples is None else delay_samples
    return apply_in_blocks(
        lambda block: _convolve_block(block, impulse_response, lag), samples, len(impulse_response)
    )


def _convolve_block(
    samples: np.ndarray, impulse_response: np.ndarray, delay_samples: int
) -> np.ndarray:
    tap_count = len(impulse_response)
    fft_size = 1 << max((3 * tap_count).bit_length(), 10)
    hop = fft_size - tap_count + 1
    padding = tap_count - 1 - delay_samples, delay_samples + -len(samples) % hop
    spectra = compute_rfft(split_frames(np.pad(samples, padding), fft_size, hop))
    spectra *= compute_rfft(impulse_response, fft_size)
    return np.fft.irfft(spectra)[:, tap_count - 1 :].ravel()[: len(samples)]
