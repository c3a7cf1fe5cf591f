"""MFCCs that match Kaldi's compute-mfcc-feats, computed in blocks of frames."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from bwe.audio.blocks import concatenate_blocks, iterate_block_starts, pad_samples, split_blocks
from bwe.audio.signal import FULL_SCALE, Audio
from bwe.audio.spectra import compute_rfft, split_frames
from bwe.util.options import require_choice, validate_option

EPSILON = float(np.finfo(np.float32).eps)
_BLOCK_FRAMES = 256  # Keeps the intermediate arrays in the CPU cache.
_NOISE_TABLE_SIZE = 1 << 19
_WINDOWS: dict[str, Callable[[int], np.ndarray]] = {
    "povey": lambda size: np.hanning(size) ** 0.85,
    "hanning": np.hanning,
    "hamming": np.hamming,
    "blackman": np.blackman,
    "rectangular": np.ones,
}


@dataclass(frozen=True)
class Mfcc:
    """The options of conf/mfcc.conf, with Kaldi's names and defaults.

    Dither differs from Kaldi's: it is added to the waveform once, not to each frame, and it is
    seeded by the samples. A clip's features thus depend on neither its name nor its job.
    """

    sample_frequency: int = 16000
    frame_length: float = 25
    frame_shift: float = 10
    low_freq: float = 20
    high_freq: float = 0
    num_mel_bins: int = 23
    num_ceps: int = 13
    snip_edges: bool = True
    dither: float = 1
    preemphasis_coefficient: float = 0.97
    window_type: str = "povey"
    cepstral_lifter: float = 22
    use_energy: bool = True

    version = 1
    """Increment when the output changes, so that work dirs recompute the dev and eval features."""

    def __post_init__(self) -> None:
        require_choice("--window-type", self.window_type, _WINDOWS)
        rate, length_ms, bin_count = self.sample_frequency, self.frame_length, self.num_mel_bins
        validate_option(1000 <= rate <= 192000, "sample_frequency", "in Hz, such as 16000")
        validate_option(1 <= length_ms <= 1000, "frame_length", "in milliseconds, from 1 to 1000")
        validate_option(
            1 <= self.frame_shift <= length_ms, "frame_shift", "from 1 ms to --frame-length"
        )
        validate_option(
            3 <= bin_count <= self.fft_size // 2, "num_mel_bins", "from 3 to half the FFT size"
        )
        validate_option(1 <= self.num_ceps <= bin_count, "num_ceps", "from 1 to --num-mel-bins")
        validate_option(self.high_hz <= rate / 2, "high_freq", "at most half of --sample-frequency")
        validate_option(
            0 <= self.low_freq < self.high_hz, "low_freq", "from 0 to below --high-freq"
        )

    @property
    def dim(self) -> int:
        return self.num_ceps

    @property
    def frame_size(self) -> int:
        return int(self.sample_frequency * self.frame_length / 1000)

    @property
    def hop(self) -> int:
        return int(self.sample_frequency * self.frame_shift / 1000)

    @property
    def fft_size(self) -> int:
        return 1 << (self.frame_size - 1).bit_length()

    @property
    def high_hz(self) -> float:
        return self.high_freq if self.high_freq > 0 else self.sample_frequency / 2 + self.high_freq

    @cached_property
    def window(self) -> np.ndarray:
        return _WINDOWS[self.window_type](self.frame_size).astype(np.float32)

    @cached_property
    def mel_weights(self) -> np.ndarray:
        """Triangular mel filters, shaped (FFT bins, mel bins)."""
        bin_mels = np.log1p(np.fft.rfftfreq(self.fft_size, 1 / self.sample_frequency) / 700)
        low_mel, high_mel = np.log1p(self.low_freq / 700), np.log1p(self.high_hz / 700)
        edges, width = np.linspace(low_mel, high_mel, self.num_mel_bins + 2, retstep=True)
        return np.maximum(1 - abs(bin_mels[:, None] - edges[1:-1]) / width, 0).astype(np.float32)

    @cached_property
    def cepstral_weights(self) -> np.ndarray:
        """The orthonormal DCT-II and the lifter, shaped (mel bins, cepstra)."""
        order, bin_count = np.arange(self.num_ceps), self.num_mel_bins
        dct = np.cos(np.pi / bin_count * np.outer(np.arange(bin_count) + 0.5, order))
        dct *= np.sqrt(np.where(order, 2, 1) / bin_count)
        if self.cepstral_lifter:
            dct *= 1 + self.cepstral_lifter / 2 * np.sin(np.pi * order / self.cepstral_lifter)
        return dct.astype(np.float32)

    def __call__(self, audio: Audio) -> np.ndarray:
        """Return float32 features, shaped (frames, cepstra). Other rates are resampled."""
        if audio.rate != self.sample_frequency:
            audio = audio.resample(self.sample_frequency).quantise()
        waveform = _apply_dither(audio.samples, self.dither)
        frame_count = len(split_frames(waveform, self.frame_size, self.hop))
        if not self.snip_edges:
            frame_count = (len(waveform) + self.hop // 2) // self.hop
            left_padding = self.frame_size // 2 - self.hop // 2
            waveform = pad_samples(waveform, left_padding, self.frame_size, "symmetric")
        frame_spans = (
            (first, min(first + _BLOCK_FRAMES, frame_count) - 1)
            for first in iterate_block_starts(frame_count, _BLOCK_FRAMES)
        )
        return concatenate_blocks(
            self._compute_block(waveform[first * self.hop : last * self.hop + self.frame_size])
            for first, last in frame_spans
        )

    def _compute_block(self, waveform: np.ndarray) -> np.ndarray:
        raw_frames = split_frames(waveform, self.frame_size, self.hop)
        centred_frames = raw_frames - (np.einsum("ij->i", raw_frames) / self.frame_size)[:, None]
        # Pre-emphasis runs over all frames as one flat array; column 0 is corrected next.
        flat_samples, emphasis = centred_frames.ravel(), np.float32(self.preemphasis_coefficient)
        frames = np.empty_like(centred_frames)
        np.multiply(flat_samples[:-1], -emphasis, out=frames.ravel()[1:])
        frames[:, 0] = -emphasis * centred_frames[:, 0]
        frames += centred_frames
        fft_input = np.zeros((len(frames), self.fft_size), np.float32)
        np.multiply(frames, self.window, out=fft_input[:, : self.frame_size])
        real_imag = compute_rfft(fft_input).view(np.float32)
        np.square(real_imag, out=real_imag)
        mel = (real_imag[:, ::2] + real_imag[:, 1::2]) @ self.mel_weights
        cepstra = np.log(np.maximum(mel, EPSILON)) @ self.cepstral_weights
        if self.use_energy:
            cepstra[:, 0] = np.log(np.maximum(np.vecdot(centred_frames, centred_frames), EPSILON))
        return cepstra


@dataclass(frozen=True)
class Fbank(Mfcc):
    """The log energy, then the log mel filterbank, as in compute-fbank-feats --use-energy."""

    num_ceps: int = 1

    @property
    def dim(self) -> int:
        return 1 + self.num_mel_bins

    @cached_property
    def cepstral_weights(self) -> np.ndarray:
        return np.eye(self.num_mel_bins, self.dim, 1, np.float32)


@cache
def _create_noise_table() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_NOISE_TABLE_SIZE, np.float32)


def _apply_dither(samples: np.ndarray, dither: float) -> np.ndarray:
    """Scale `samples` to the 16-bit range, and add noise with standard deviation `dither`.

    The noise is read from a table, since generating it would cost as much as the FFTs.
    """
    scale, block_size, seed = np.float32(FULL_SCALE), _NOISE_TABLE_SIZE // 2, 0
    if not dither:
        return concatenate_blocks(block * scale for block in split_blocks(samples))
    for block in split_blocks(samples, block_size):
        seed = zlib.crc32((block[::64] * scale + 0).tobytes(), seed)  # + 0 turns -0.0 into 0.0
    noise = dither * _create_noise_table()[seed % block_size :][: min(block_size, len(samples))]
    return concatenate_blocks(
        block * scale + noise[: len(block)] for block in split_blocks(samples, block_size)
    )
