"""Waveform augmentation: reverberation, noise, speed perturbation and narrowband channels."""

from bwe.augment.channel import CHANNELS, Narrow
from bwe.augment.noise_corpus import DISTORTIONS, NoiseCorpus
from bwe.augment.transforms import Mix, Resample, Reverb, Speed

__all__ = ["CHANNELS", "DISTORTIONS", "Mix", "Narrow", "NoiseCorpus", "Resample", "Reverb", "Speed"]
