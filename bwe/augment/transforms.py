"""Resampling, speed perturbation, reverberation and additive noise. All are deterministic."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import soundfile
import soxr
from cachetools import LRUCache, cached

from bwe.audio import Audio, read_audio_channels
from bwe.audio.signal import compute_mean_power
from bwe.audio.spectra import apply_fir_filter
from bwe.errors import BweError
from bwe.util.options import validate_option

_CACHE_BYTES = 256 << 20
_LONG_SECONDS = 30


def _read_noise(file: str, rate: int) -> np.ndarray:
    """Return the first audio channel of a noise or impulse response file, at `rate` Hz."""
    samples = read_audio_channels(Path(file))[0].resample(rate).samples
    if not compute_mean_power(samples):
        raise BweError(f"{file}: is silent, so it cannot be mixed with speech; remove it")
    return samples


load_noise = cached(LRUCache(_CACHE_BYTES, getsizeof=lambda samples: samples.nbytes))(_read_noise)


@lru_cache(maxsize=1 << 16)
def _get_seekable_length(file: str, rate: int) -> int:
    """Return the sample count of a long WAV file that needs no resampling, and otherwise 0."""
    try:
        info = soundfile.info(file)
    except soundfile.LibsndfileError:
        return 0
    is_seekable = (info.format, info.subtype, info.samplerate) == ("WAV", "PCM_16", rate)
    return info.frames if is_seekable and info.duration > _LONG_SECONDS else 0


def _read_segment(file: str, rate: int, start: float, max_length: int) -> np.ndarray:
    """Read up to `max_length` samples from the fraction `start` of a file.

    Long files are read by seeking, since MUSAN's 100 hours do not fit in the cache.
    """
    if length := _get_seekable_length(file, rate):
        frames, _ = soundfile.read(
            file, max_length, int(start * length), dtype="float32", always_2d=True
        )
        return frames[:, 0]
    noise = load_noise(file, rate)
    return noise[int(start * len(noise)) :][:max_length]


def _match_power(audio: Audio, samples: np.ndarray) -> Audio:
    gain = np.sqrt(compute_mean_power(audio.samples) / (compute_mean_power(samples) or 1))
    return Audio(samples * np.float32(gain), audio.rate)


@dataclass(frozen=True)
class Resample:
    """Change the sampling rate."""

    rate: int = 16000

    version = 1

    def __post_init__(self) -> None:
        validate_option(1000 <= self.rate <= 192000, "rate", "in Hz, such as 16000")

    def __call__(self, audio: Audio) -> Audio:
        return audio.resample(self.rate)


@dataclass(frozen=True)
class Speed:
    """Multiply the playback speed by `factor`, which scales pitch and formants too."""

    factor: float = 1.0

    version = 1

    def __post_init__(self) -> None:
        validate_option(0.5 <= self.factor <= 2, "factor", "from 0.5 to 2")

    def __call__(self, audio: Audio) -> Audio:
        return Audio(soxr.resample(audio.samples, audio.rate * self.factor, audio.rate), audio.rate)


@dataclass(frozen=True)
class Reverb:
    """Convolve with a room impulse response, aligned at its peak. Length and power are kept."""

    file: str = ""

    version = 1

    def __call__(self, audio: Audio) -> Audio:
        return add_reverberation(audio, load_noise(self.file, audio.rate))


def add_reverberation(audio: Audio, response: np.ndarray) -> Audio:
    peak_index = int(abs(response).argmax())
    return _match_power(audio, apply_fir_filter(audio.samples, response, peak_index))


@dataclass(frozen=True)
class Mix:
    """Add the noise in `file` at `snr` dB below the whole clip's power, then restore that power.

    The noise starts at the fraction `start` of its length, and repeats after `gap` seconds.
    """

    file: str = ""
    snr: float = 10
    start: float = 0
    gap: float = 0

    version = 1

    def __call__(self, audio: Audio) -> Audio:
        return self.add_noise(audio, self.read_noise(audio))

    def read_noise(self, audio: Audio) -> np.ndarray:
        noise = _read_segment(self.file, audio.rate, self.start, length := len(audio.samples))
        if missing_count := length - len(noise):
            gap = np.zeros(round(self.gap * audio.rate), np.float32)
            cycle = np.concatenate([gap, _read_segment(self.file, audio.rate, 0, missing_count)])
            noise = np.concatenate([noise, np.resize(cycle, missing_count)])
        return noise

    def add_noise(self, audio: Audio, noise: np.ndarray) -> Audio:
        power_ratio = compute_mean_power(audio.samples) / (compute_mean_power(noise) or 1)
        gain = np.sqrt(power_ratio * 10 ** (-self.snr / 10))
        return _match_power(audio, audio.samples + np.float32(gain) * noise)
