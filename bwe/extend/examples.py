"""Training pairs: an augmented wideband chunk, and that chunk through a narrowband channel."""

from collections.abc import Sequence

import numpy as np

from bwe.audio import WIDEBAND_RATE, Audio
from bwe.audio.spectra import apply_fir_filter
from bwe.augment import NoiseCorpus
from bwe.augment.sampling import (
    sample_chunk,
    sample_resampling_channel,
    sample_telephone_channel,
    scale_to_level,
)

_CODEC_PROBABILITIES = {"g711": 0.45, "g711a": 0.15, "gsm": 0.1, "g723": 0.26, "opus": 0.04}
"""Opus is rare, since encoding it takes longer than a pass of the network."""


class PairSampler:
    """Samples training pairs from int16 clips at 16 kHz."""

    def __init__(
        self, clips: Sequence[np.ndarray], noise_corpus: NoiseCorpus, telephone_probability: float
    ) -> None:
        self._clips = clips
        self._noise_corpus = noise_corpus
        self._telephone_probability = telephone_probability
        self._ends = np.cumsum([len(clip) for clip in clips])

    def sample_pair(self, rng: np.random.Generator, length: int) -> np.ndarray:
        """Return the upsampled narrowband chunk and its original, shaped (2, length)."""
        wideband = self._sample_wideband(rng, length)
        if rng.random() < self._telephone_probability:
            channel = sample_telephone_channel(rng, _CODEC_PROBABILITIES)
        else:
            channel = sample_resampling_channel(rng)
        return np.stack([channel(wideband).resample(WIDEBAND_RATE).samples, wideband.samples])

    def _sample_wideband(self, rng: np.random.Generator, length: int) -> Audio:
        clip = self._clips[np.searchsorted(self._ends, rng.integers(self._ends[-1]), "right")]
        # Below a speed of 0.94, the top of the high band would be empty.
        speed = round(rng.uniform(0.94, 1.2), 2) if rng.random() < 0.7 else 1
        audio = sample_chunk(clip, length, rng, speed)
        if self._noise_corpus.distortions and rng.random() < 0.3:
            distortion = rng.choice(self._noise_corpus.distortions)
            for transform in self._noise_corpus.sample_transforms(distortion, rng):
                audio = transform(audio)
        if rng.random() < 0.5:  # A random microphone response.
            gains_db = np.interp(np.linspace(0, 7, 33), range(8), rng.normal(0, 2.5, 8))
            response = np.roll(np.fft.irfft(10 ** (gains_db / 20)), 32).astype(np.float32)
            audio = Audio(apply_fir_filter(audio.samples, response), WIDEBAND_RATE)
        audio = scale_to_level(audio, rng.uniform(-36, -18))
        if rng.random() < 0.06:  # One side of a call is silent while the other party talks.
            audio.samples[slice(*sorted(rng.integers(length, size=2)))] *= rng.choice([0, 0.01])
        return audio.quantise()
