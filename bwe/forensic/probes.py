"""Distortions that `RecordingCondition` does not measure, and that raise non-target scores."""

import numpy as np

from bwe.audio import WIDEBAND_RATE, Audio, Transform
from bwe.audio.signal import fit_length
from bwe.augment import Mix, Speed
from bwe.augment.codecs import Codec
from bwe.augment.stages import BandPass


def _add_second_talker(audio: Audio) -> Audio:
    other = Speed(0.8)(Audio(audio.samples[::-1].copy(), audio.rate))
    return Mix(snr=6).add_noise(audio, fit_length(other.samples, len(audio.samples)))


def _add_faint_noise(audio: Audio) -> Audio:
    noise = np.random.default_rng(0).standard_normal(len(audio.samples), np.float32)
    return Mix(snr=20).add_noise(audio, noise)


def _apply_overload(audio: Audio) -> Audio:
    level = 2 * audio.samples.std()
    return Audio(level * np.tanh(2 * audio.samples / level), audio.rate)


def _apply_high_pass(audio: Audio) -> Audio:
    return BandPass(400, audio.rate // 2)(audio)


HIGH_PASS = "a high-pass filter"
"""Ordinary channels and microphones differ in this, so it never withholds a ratio."""
PROBES: dict[str, Transform] = {
    "a raised pitch or speed": Speed(1.25),
    "a lowered pitch or speed": Speed(0.8),
    "a low-rate speech codec": Codec("opus", WIDEBAND_RATE, 6),
    "low-rate MP3": Codec("mp3", WIDEBAND_RATE, 16),
    "a second talker": _add_second_talker,
    "faint noise": _add_faint_noise,
    "overload": _apply_overload,
    HIGH_PASS: _apply_high_pass,
}
