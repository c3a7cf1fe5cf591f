"""The mono `Audio` type, with resampling, quantisation and level measurement."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import soxr

from bwe.audio.blocks import BLOCK_SIZE, concatenate_blocks, pad_samples, split_blocks
from bwe.errors import BweError

NARROWBAND_RATE = 8000
WIDEBAND_RATE = 16000
FULL_SCALE = 32768
_POSITIVE_PEAK_SCALE = FULL_SCALE / (FULL_SCALE - 1)


class _Waveform(NamedTuple):
    samples: np.ndarray
    rate: int


class Audio(_Waveform):
    """Mono float samples with full scale at ±1. Integer samples are converted to that scale."""

    __slots__ = ()

    def __new__(cls, samples: np.ndarray, rate: int) -> Audio:
        samples = np.asarray(samples)
        if samples.ndim != 1:
            raise BweError(f"got samples of shape {samples.shape}; pass one audio channel")
        if samples.dtype.kind != "f":
            samples = _convert_to_float(samples)
        return super().__new__(cls, samples, rate)

    @classmethod
    def from_array(cls, samples: np.ndarray, rate: int) -> Audio:
        """Convert user-supplied mono `samples` to float32. Reject an empty or non-finite array."""
        samples = cls(samples, rate).samples.astype(np.float32)
        if not samples.size or not np.isfinite(samples).all():
            raise BweError("samples is empty or contains NaN or infinity; pass finite samples")
        return cls(samples, rate)

    @property
    def duration_seconds(self) -> float:
        return len(self.samples) / self.rate

    def resample(self, rate: int) -> Audio:
        """Resample with SoX's default filter (libsoxr HQ: linear phase, time-aligned)."""
        if rate == self.rate:
            return self
        if len(self.samples) <= BLOCK_SIZE:
            return Audio(soxr.resample(self.samples, self.rate, rate, "HQ"), rate)
        stream = soxr.ResampleStream(self.rate, rate, 1, self.samples.dtype, "HQ")
        blocks = chain(split_blocks(self.samples), [self.samples[:0]])
        samples = concatenate_blocks(stream.resample_chunk(b, last=not len(b)) for b in blocks)
        return Audio(samples, rate)

    @property
    def is_silent(self) -> bool:
        return not any(block.any() for block in split_blocks(self.samples))

    def _iterate_rounded_blocks(self) -> Iterator[np.ndarray]:
        """Round to 16-bit values. A signal that exceeds full scale is attenuated, not clipped."""
        peak = max(
            max(float(block.max(initial=0)) * _POSITIVE_PEAK_SCALE, -float(block.min(initial=-1)))
            for block in split_blocks(self.samples)
        )
        gain = np.float32(FULL_SCALE / peak)
        for block in split_blocks(self.samples):
            scaled_block = block * gain
            yield np.rint(scaled_block, out=scaled_block).astype(np.float32, copy=False)

    def iterate_pcm16_blocks(self) -> Iterator[np.ndarray]:
        return (block.astype(np.int16) for block in self._iterate_rounded_blocks())

    def to_pcm16(self) -> np.ndarray:
        return concatenate_blocks(self.iterate_pcm16_blocks())

    def quantise(self) -> Audio:
        """Return the audio quantised to 16 bits, as if written to a file and read again."""
        step = np.float32(1 / FULL_SCALE)
        blocks = (np.multiply(block, step, out=block) for block in self._iterate_rounded_blocks())
        return Audio(concatenate_blocks(blocks), self.rate)


def _convert_to_float(samples: np.ndarray) -> np.ndarray:
    """Map the range of an integer dtype to ±1. For unsigned dtypes, the midpoint maps to 0."""
    if samples.dtype.kind not in "iu" or samples.dtype.itemsize > 4:
        raise BweError(
            f"got {samples.dtype} samples, whose full scale is unknown; "
            "pass floats within ±1, or int16"
        )
    full_scale = np.float32(2 ** (8 * samples.dtype.itemsize - 1))
    scaled_samples = samples.astype(np.float32) / full_scale
    return scaled_samples - 1 if samples.dtype.kind == "u" else scaled_samples


type Transform = Callable[[Audio], Audio]


def compute_mean_power(samples: np.ndarray) -> float:
    """Return the mean square."""
    return sum(float(block @ block) for block in split_blocks(samples)) / max(len(samples), 1)


def fit_length(samples: np.ndarray, length: int) -> np.ndarray:
    """Truncate or zero-pad the end of `samples` to `length`."""
    padding = length - len(samples)
    return pad_samples(samples, 0, padding, "constant") if padding > 0 else samples[:length]


def compute_active_level(audio: Audio) -> float:
    """Return the RMS of the 20 ms frames within 25 dB of the 95th-percentile frame energy."""
    frame_size = audio.rate // 50
    frame_count = max(len(audio.samples) // frame_size, 1)
    frames = fit_length(audio.samples, frame_count * frame_size).reshape(frame_count, frame_size)
    blocks = split_blocks(frames, BLOCK_SIZE // frame_size)
    energy = concatenate_blocks(
        np.einsum("ij,ij->i", block, block, dtype=np.float64) / frame_size for block in blocks
    )
    energy = np.sort(energy[energy > energy.max() * 1e-6])
    if not len(energy):
        return 0.0
    return float(np.sqrt(energy[energy >= energy[len(energy) * 19 // 20] * 10**-2.5].mean()))
