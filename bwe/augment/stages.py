"""The stages of a `Channel`, other than codecs and plain resampling."""

from dataclasses import dataclass

import numpy as np

from bwe.audio import Audio
from bwe.audio.signal import fit_length
from bwe.audio.spectra import apply_fir_filter, design_band_pass

SNR_BAND_HZ = 312.5, 3406.25
"""The band in which an SNR is defined: the telephone band, in whole bins of 31.25 Hz."""
_PACKETS_PER_SECOND = 50


@dataclass(frozen=True)
class AddNoise:
    """Add stationary Gaussian noise, `snr_db` below the signal in `SNR_BAND_HZ`.

    `slope_db` is per octave: 0 is white noise, -3 pink and -6 brown.
    """

    snr_db: float
    slope_db: float
    seed: int

    def __call__(self, audio: Audio) -> Audio:
        length = len(audio.samples)
        spectrum, hz = np.fft.rfft(audio.samples), np.fft.rfftfreq(length, 1 / audio.rate)
        noise = np.fft.rfft(np.random.default_rng(self.seed).standard_normal(length))
        noise *= 10 ** (self.slope_db * np.log2(hz.clip(100)) / 20)
        in_band = (hz >= SNR_BAND_HZ[0]) & (hz < SNR_BAND_HZ[1])
        noise *= np.linalg.norm(spectrum[in_band]) / np.linalg.norm(noise[in_band])
        mixed = np.fft.irfft(spectrum + 10 ** (-self.snr_db / 20) * noise, length)
        return Audio(mixed.astype(np.float32), audio.rate)


@dataclass(frozen=True)
class ClipPeaks:
    """Hard-clip this `fraction` of the samples."""

    fraction: float

    def __call__(self, audio: Audio) -> Audio:
        limit = np.quantile(abs(audio.samples), 1 - self.fraction)
        return Audio(audio.samples.clip(-limit, limit), audio.rate)


@dataclass(frozen=True)
class BandPass:
    """A linear-phase FIR filter. With `low_hz` 0, it is a low-pass filter."""

    low_hz: int
    high_hz: int
    tap_count: int = 161

    def __call__(self, audio: Audio) -> Audio:
        response = design_band_pass(self.low_hz, self.high_hz, audio.rate, self.tap_count)
        return Audio(apply_fir_filter(audio.samples, response), audio.rate)


@dataclass(frozen=True)
class Decimate:
    """Halve the sampling rate with no anti-aliasing filter."""

    def __call__(self, audio: Audio) -> Audio:
        return Audio(audio.samples[::2], audio.rate // 2)


@dataclass(frozen=True)
class Interpolate:
    """Double the sampling rate by linear interpolation or a zero-order hold. Both leave images."""

    is_linear: bool

    def __call__(self, audio: Audio) -> Audio:
        samples = np.repeat(audio.samples, 2)
        if self.is_linear:
            samples = (samples + np.roll(samples, -1)) / 2
        return Audio(samples, 2 * audio.rate)


@dataclass(frozen=True)
class DropPackets:
    """Replace each 20 ms packet, with `probability`, by the previous one times `gain`."""

    probability: float
    gain: float
    seed: int

    def __call__(self, audio: Audio) -> Audio:
        size = audio.rate // _PACKETS_PER_SECOND
        packet_count = -(-len(audio.samples) // size)
        packets = fit_length(audio.samples, packet_count * size).reshape(-1, size).copy()
        is_lost = np.random.default_rng(self.seed).random(packet_count - 1) < self.probability
        for index in np.flatnonzero(is_lost):
            packets[index + 1] = self.gain * packets[index]
        return Audio(packets.ravel()[: len(audio.samples)], audio.rate)
