"""High-band synthesis from the narrowband LP residual, shared by `lpas` and `cvae`."""

import numpy as np

from bwe.audio.linear_prediction import compute_frequency_response, fit_lpc
from bwe.audio.spectra import (
    compute_power,
    compute_rfft,
    create_hann_window,
    overlap_add,
    split_centred_frames,
)
from bwe.extend.base import high_pass


class LpAnalysis:
    """LP analysis of 8 kHz audio, in half-overlapping frames with a root-Hann window."""

    def __init__(self, narrowband: np.ndarray, frame_size: int, order: int) -> None:
        self.frame_size = frame_size
        self.fft_size = 1 << (frame_size + order - 1).bit_length()
        frames = split_centred_frames(narrowband, frame_size, frame_size // 2)
        self.spectra = compute_rfft(frames * np.sqrt(create_hann_window(frame_size)), self.fft_size)
        self.power = compute_power(self.spectra)
        self.polynomials, self.residual_power = fit_lpc(self.power, order)

    def synthesise_high_band(self, envelope: np.ndarray) -> np.ndarray:
        """Return the 16 kHz high band: the extended residual, filtered by `envelope`.

        `envelope` covers 4 to 8 kHz, and is shaped (frames, fft_size // 2 + 1). Inserting a zero
        after each sample of the residual mirrors its spectrum about 4 kHz.
        """
        residual = self.spectra * compute_frequency_response(self.polynomials, self.fft_size)
        wideband_spectra = np.zeros((len(residual), self.fft_size + 1), np.complex64)
        wideband_spectra[:, self.fft_size // 2 :] = 2 * residual[:, ::-1].conj() * envelope
        window = np.sqrt(create_hann_window(2 * self.frame_size))
        frames = np.fft.irfft(wideband_spectra)[:, : 2 * self.frame_size] * window
        return high_pass(overlap_add(frames, self.frame_size)[self.frame_size :])
