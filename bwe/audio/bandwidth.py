"""Estimation of the effective bandwidth of audio, independent of its sampling rate."""

from functools import cache
from typing import NamedTuple

import numpy as np

from bwe.audio.blocks import BLOCK_SIZE, concatenate_blocks, split_blocks
from bwe.audio.signal import NARROWBAND_RATE, WIDEBAND_RATE, Audio
from bwe.audio.spectra import compute_power, compute_rfft, split_frames

BIN_HZ = 31.25
_MAX_FRAMES = 4000
_SMOOTHING_FRAMES = 6  # 0.1 s
_TELEPHONE_BINS = slice(10, 109)  # 300–3400 Hz
_TELEPHONE_HZ = 300, 3400
_UPPER_TELEPHONE_HZ = 2400, 3300  # The highest band that every telephone channel passes.
_HIGH_BAND_HZ = 4750, 7000  # Above a resampler's transition band.
_EMPTY_BAND_DB = 52
_CLIPPING_LEVEL = 0.7  # Relative to the peak; resampling makes clipped samples overshoot.
_MIN_CLIPPED_FRACTION = 0.01  # Unclipped speech rarely has this many samples near its peak.
_MIN_UNCLIPPED_FRAMES = 10
_MAX_PAUSE_ATTENUATION_DB = 35  # Of wideband pauses, which may be the only unclipped frames.


def _select_nonzero_frames(samples: np.ndarray, frame_size: int) -> np.ndarray:
    """Return frames spread evenly over `samples`, excluding all-zero frames."""
    hop = max(frame_size // 2, len(samples) // _MAX_FRAMES)
    blocks = split_blocks(split_frames(samples, frame_size, hop), BLOCK_SIZE // hop + 1)
    return concatenate_blocks(frames[frames.any(axis=1)] for frames in blocks)


def compute_frame_spectra(audio: Audio, rate: int) -> np.ndarray:
    """Return the power spectra of the non-zero frames of `audio`, resampled to `rate`.

    The result is shaped (frames, bins), with bins of `BIN_HZ`.
    """
    window = _create_window(rate)
    frames = _select_nonzero_frames(audio.resample(rate).samples, len(window))
    return compute_power(compute_rfft(frames * window))


@cache
def _create_window(rate: int) -> np.ndarray:
    """Return a Kaiser window for `rate`.

    At 16 kHz its side lobes are lower, since an empty high band is more attenuated than the edges
    of the telephone band.
    """
    return np.kaiser(round(rate / BIN_HZ), 10 if rate == WIDEBAND_RATE else 8).astype(np.float32)


def _compute_level_db(spectra: np.ndarray, low_hz: float, high_hz: float) -> np.ndarray:
    """Return the mean level of each frame from `low_hz` to `high_hz`."""
    band = spectra[:, round(low_hz / BIN_HZ) : round(high_hz / BIN_HZ)]
    return 10 * np.log10(band.mean(axis=1) + 1e-20)


def _compute_attenuation_db(spectra: np.ndarray, low_hz: float, high_hz: float) -> float:
    """Return how far the band's 98th-percentile level is below that of the telephone band."""
    telephone_db = _compute_level_db(spectra, *_TELEPHONE_HZ)
    band_db = _compute_level_db(spectra, low_hz, high_hz)
    return float(np.percentile(telephone_db, 98) - np.percentile(band_db, 98))


def is_narrowband(audio: Audio) -> bool:
    """Return True if `audio` contains no speech above 4 kHz.

    That band may still contain noise, resampling images, or clipping and codec artefacts.
    """
    if audio.rate <= NARROWBAND_RATE:
        return True
    window = _create_window(WIDEBAND_RATE)
    frames = _select_nonzero_frames(audio.resample(WIDEBAND_RATE).samples, len(window))
    if not len(frames):
        return True
    spectra = compute_power(compute_rfft(frames * window))
    upper_db = _compute_level_db(spectra, *_UPPER_TELEPHONE_HZ)
    strong_spectra = spectra[upper_db >= np.median(upper_db)]
    return (
        _has_only_noise_floor(spectra)
        or _has_lowpass_cutoff(spectra, strong_spectra)
        or _has_spectral_images(strong_spectra)
        or _has_only_clipping_distortion(frames, spectra)
    )


def _has_only_clipping_distortion(frames: np.ndarray, spectra: np.ndarray) -> bool:
    """Return True if the audio is clipped, and its unclipped frames have no high band."""
    magnitudes = np.abs(frames)
    is_clipped = magnitudes > _CLIPPING_LEVEL * magnitudes.max()
    if np.count_nonzero(is_clipped) < _MIN_CLIPPED_FRACTION * is_clipped.size:
        return False
    unclipped_spectra = spectra[~is_clipped.any(axis=1)]
    return (
        len(unclipped_spectra) >= _MIN_UNCLIPPED_FRAMES
        and _has_only_noise_floor(unclipped_spectra)
        and _compute_attenuation_db(unclipped_spectra, *_HIGH_BAND_HZ) > _MAX_PAUSE_ATTENUATION_DB
    )


def _has_only_noise_floor(spectra: np.ndarray) -> bool:
    """Return True if the high band is empty or contains only dither or companding noise.

    Dither has a constant level and companding noise tracks the signal level, unlike speech.
    """
    telephone_db = _compute_level_db(spectra, *_TELEPHONE_HZ)
    high_band_db = _compute_level_db(spectra, *_HIGH_BAND_HZ)
    is_loud = telephone_db >= np.median(telephone_db)
    attenuation_db = _compute_attenuation_db(spectra, *_HIGH_BAND_HZ)
    is_constant = np.percentile(high_band_db, 98) < np.percentile(high_band_db[is_loud], 20) + 3
    full_band_db = _compute_level_db(spectra, 0, WIDEBAND_RATE)
    is_signal_dependent = np.std((full_band_db - high_band_db)[is_loud]) < 2.5
    return bool(
        attenuation_db > _EMPTY_BAND_DB
        or (attenuation_db > 20 and (is_constant or is_signal_dependent))
    )


def _has_lowpass_cutoff(spectra: np.ndarray, strong_spectra: np.ndarray) -> bool:
    """Detect the notch at 4 kHz that the anti-aliasing filter of 8 kHz sampling leaves.

    The notch appears only in unclipped frames. A wideband codec partly fills it, so strong
    attenuation of all bands above 4 kHz is accepted too.
    """
    upper_db = _compute_level_db(strong_spectra, *_UPPER_TELEPHONE_HZ)
    notch_db = np.percentile(upper_db - _compute_level_db(strong_spectra, 3930, 4090), 75)
    high_band_db = np.max(
        [_compute_level_db(strong_spectra, hz, hz + 500) for hz in range(4000, 7000, 500)], axis=0
    )
    return bool(
        notch_db > 36
        or (
            np.median(upper_db - high_band_db) > 21
            and _compute_attenuation_db(spectra, *_HIGH_BAND_HZ) > 40
        )
    )


def _has_spectral_images(strong_spectra: np.ndarray) -> bool:
    """Detect spectral fine structure mirrored about 4 kHz by sample-and-hold or interpolation."""
    log_spectra = np.log(strong_spectra + 1e-20)
    fine_structure = log_spectra[:, 2:-2] - (log_spectra[:, :-4] + log_spectra[:, 4:]) / 2
    # 940–3250 Hz, and its image.
    baseband, image = fine_structure[:, 28:103], fine_structure[:, ::-1][:, 28:103]
    norms = np.linalg.norm(baseband, axis=1) * np.linalg.norm(image, axis=1)
    return bool(np.median(np.vecdot(baseband, image) / (norms + 1e-20)) > 0.7)


def has_energy_in_band(audio: Audio, low_hz: float, high_hz: float) -> bool:
    """Return False if a filter has removed the band from `low_hz` to `high_hz`."""
    spectra = compute_frame_spectra(audio, WIDEBAND_RATE)
    return len(spectra) > 0 and _compute_attenuation_db(spectra, low_hz, high_hz) <= _EMPTY_BAND_DB


class BandEdges(NamedTuple):
    """The drop in spectral level just below and just above the telephone band.

    `nyquist_drop_db` is the further drop up to 4 kHz, which codec noise prevents. It is None
    unless the audio is sampled at 8 kHz, since resampling causes that drop regardless of the codec.
    """

    lower_drop_db: float
    upper_drop_db: float
    nyquist_drop_db: float | None

    @classmethod
    def from_audio(cls, audio: Audio) -> BandEdges:
        spectra = compute_frame_spectra(audio, NARROWBAND_RATE)
        lower_db = _compute_level_db(spectra, 300, 900)
        upper_db = _compute_level_db(spectra, 2800, 3300)
        is_loud = lower_db >= np.median(lower_db)
        snr_proxy_db = 2 * upper_db - _compute_level_db(spectra, 0, NARROWBAND_RATE)
        has_high_snr = snr_proxy_db >= np.percentile(snr_proxy_db, 90)
        edge_db = _compute_level_db(spectra, 3650, 3800)
        nyquist_db = _compute_level_db(spectra, 3920, 4000)
        return cls(
            float(np.median((lower_db - _compute_level_db(spectra, 90, 190))[is_loud])),
            float(np.median((upper_db - edge_db)[has_high_snr])),
            float(np.median(edge_db - nyquist_db)) if audio.rate == NARROWBAND_RATE else None,
        )

    @property
    def is_telephone_band(self) -> bool:
        """Whether the edges match a telephone channel's.

        A low-bitrate codec partly fills the upper edge, so the lower edge is then checked too.
        """
        may_have_codec_noise = self.nyquist_drop_db is None or self.nyquist_drop_db < 15
        return self.upper_drop_db > 21 or (
            may_have_codec_noise and min(self.upper_drop_db, self.lower_drop_db) > 12
        )

    @property
    def is_sharp(self) -> bool:
        return min(self.upper_drop_db, self.lower_drop_db) >= 22

    @property
    def has_codec_noise(self) -> bool:
        """Whether out-of-band noise exceeds that of G.711, as with GSM, AMR and similar codecs."""
        is_flat = self.nyquist_drop_db is not None and self.nyquist_drop_db < 6
        return is_flat and self.lower_drop_db > 10 and self.lower_drop_db + self.upper_drop_db < 55


def has_constant_level(audio: Audio) -> bool:
    """Return True for silence, a tone or stationary noise. The test is independent of gain."""
    power = compute_frame_spectra(audio, NARROWBAND_RATE)[:, _TELEPHONE_BINS].sum(axis=1)
    if len(power) < _SMOOTHING_FRAMES:
        return True
    smoothed_power = np.convolve(power, np.ones(_SMOOTHING_FRAMES), "valid")
    low_power, high_power = np.percentile(smoothed_power, [2, 98])
    return bool(high_power <= 2 * low_power)
