"""Linear prediction (LPC), vectorised over frames."""

from functools import cache

import numpy as np

from bwe.audio.spectra import compute_power, compute_rfft, create_hann_window, split_centred_frames

HIGH_BAND_ORDER = 9


def solve_levinson(autocorrelation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Run the Levinson-Durbin recursion on `autocorrelation`, shaped (frames, order + 1).

    Return the polynomials A(z), in the same shape with a leading 1, and the prediction errors.
    """
    lags = np.array(autocorrelation.T, np.float64, order="C")
    error = lags[0] * (1 + 1e-6) + 1e-30  # A noise floor at -60 dB keeps every filter stable.
    a = np.zeros_like(lags)
    a[0] = 1
    for order in range(1, len(lags)):
        reflection = -np.einsum("kf,kf->f", a[:order], lags[order:0:-1]) / error
        a[1 : order + 1] += reflection * a[order - 1 :: -1]
        error *= 1 - reflection**2
    return np.array(a.T, np.float32, order="C"), error


def fit_lpc(power: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `solve_levinson` for `power` spectra, shaped (frames, bins) from 0 Hz to Nyquist."""
    return solve_levinson(power @ _build_autocorrelation_matrix(power.shape[1], order))


def compute_frequency_response(
    polynomials: np.ndarray, fft_size: int, first_bin: int = 0
) -> np.ndarray:
    """Return `rfft(polynomials, fft_size)[:, first_bin:]`, by a faster matrix product."""
    dft_matrix = _build_dft_matrix(polynomials.shape[1], fft_size, first_bin)
    return (polynomials @ dft_matrix).view(np.complex64)


@cache
def _build_autocorrelation_matrix(bin_count: int, order: int) -> np.ndarray:
    """Use float64, since float32 rounding error approaches the noise floor of `solve_levinson`."""
    return np.fft.irfft(np.eye(bin_count))[:, : order + 1].copy()


@cache
def _build_dft_matrix(coefficient_count: int, fft_size: int, first_bin: int) -> np.ndarray:
    matrix = np.fft.rfft(np.eye(coefficient_count), fft_size)[:, first_bin:]
    return matrix.astype(np.complex64, order="C").view(np.float32)


def fit_high_band_lpc(wideband: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit LPC models to the 4–8 kHz band of 16 kHz samples, in 20 ms frames every 10 ms.

    Return A(z), shaped (frames, `HIGH_BAND_ORDER` + 1), and the mean power of each frame.
    """
    frames = split_centred_frames(wideband, 320, 160) * np.sqrt(create_hann_window(320))
    power = compute_power(compute_rfft(frames, 512))[:, 128:] + 1e-8
    return fit_lpc(power, HIGH_BAND_ORDER)[0], power.mean(axis=1)


def compute_envelopes(polynomials: np.ndarray, mean_power: np.ndarray) -> np.ndarray:
    """Return the power envelopes of the models from `fit_high_band_lpc`, shaped (frames, 129)."""
    unscaled_envelopes = 1 / (compute_power(compute_rfft(polynomials, 256)) + 1e-6)
    return unscaled_envelopes * (mean_power / unscaled_envelopes.mean(axis=1))[:, None]
