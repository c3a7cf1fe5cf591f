"""Training pairs: a clean chunk, and that chunk with reverberation or additive noise.

A network overfits a small set of rooms and noises, so each is perturbed, and half of the music
is generated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bwe.audio import WIDEBAND_RATE, Audio, Transform
from bwe.audio.spectra import apply_fir_filter
from bwe.augment import Mix, NoiseCorpus, Reverb, Speed, synthetic
from bwe.augment.sampling import sample_chunk
from bwe.augment.transforms import add_reverberation, load_noise
from bwe.enhance.settings import EnhanceSettings

_DISTORTION_PROBABILITIES = {"reverb": 0.4, "noise": 0.18, "music": 0.3, "babble": 0.12}
_DIRECT_PATH_SAMPLES = WIDEBAND_RATE // 1000  # Counted from the peak of an impulse response.


@dataclass(frozen=True)
class NoisyChunkSampler:
    """Samples training batches from int16 clips at 16 kHz, whose speaker indices are `labels`."""

    clips: Sequence[np.ndarray]
    labels: np.ndarray
    noise_corpus: NoiseCorpus
    settings: EnhanceSettings

    def __call__(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return distorted and clean chunks, each shaped (batch, samples), and their labels."""
        rows = rng.integers(len(self.clips), size=self.settings.batch_size)
        noisy, clean = np.stack([self._sample_pair(self.clips[row], rng) for row in rows], axis=1)
        return noisy, clean, self.labels[rows]

    def _sample_pair(self, clip: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        clean = sample_chunk(clip, round(self.settings.seconds * WIDEBAND_RATE), rng)
        is_clean = rng.random() < self.settings.clean_share
        noisy = clean if is_clean else self._apply_distortion(clean, rng)
        return np.stack([noisy.samples, clean.samples])

    def _apply_distortion(self, audio: Audio, rng: np.random.Generator) -> Audio:
        distortions = self.noise_corpus.distortions
        probabilities = np.array([_DISTORTION_PROBABILITIES[name] for name in distortions])
        distortion = rng.choice(distortions, p=probabilities / probabilities.sum())
        snr = 20 * rng.random() ** 2 - 2
        if distortion == "music" and rng.random() < 0.5:
            return Mix(snr=snr).add_noise(audio, _sample_music(len(audio.samples), rng))
        transforms: Sequence[Transform] = self.noise_corpus.sample_transforms(distortion, rng)
        for transform in transforms:
            if isinstance(transform, Mix):
                mix = replace(transform, snr=snr + 10 * np.log10(len(transforms)))
                audio = _add_perturbed_noise(audio, mix, rng)
            elif isinstance(transform, Reverb):
                audio = add_reverberation(audio, _sample_room(transform.file, rng))
        return audio


def _sample_music(length: int, rng: np.random.Generator) -> np.ndarray:
    music = synthetic.generate_music(rng, length)
    response = synthetic.generate_room(int(rng.integers(1 << 20)))
    return apply_fir_filter(music, response.samples, 0) if rng.random() < 0.6 else music


def _add_perturbed_noise(audio: Audio, mix: Mix, rng: np.random.Generator) -> Audio:
    """Add the noise of `mix` at a random speed."""
    speed = round(2 ** rng.uniform(-0.6, 0.6), 1)
    template = Audio(np.zeros(int(len(audio.samples) * speed) + 8, np.float32), audio.rate)
    noise = Speed(speed)(Audio(mix.read_noise(template), audio.rate)).samples[: len(audio.samples)]
    return mix.add_noise(audio, noise)


def _sample_room(file: str, rng: np.random.Generator) -> np.ndarray:
    """Return one second of an impulse response, with a random room size and microphone distance."""
    response = load_noise(file, WIDEBAND_RATE)
    response = response[: abs(response).argmax() + WIDEBAND_RATE]
    response = Speed(2 ** rng.uniform(-0.5, 0.5))(Audio(np.pad(response, 8), WIDEBAND_RATE)).samples
    response[abs(response).argmax() + _DIRECT_PATH_SAMPLES :] *= 10 ** (rng.uniform(-6, 4) / 20)
    return response
