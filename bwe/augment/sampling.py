"""Random channels and chunks for training, all from 16 kHz audio."""

from collections.abc import Mapping

import numpy as np

from bwe.audio import NARROWBAND_RATE, WIDEBAND_RATE, Audio, Transform
from bwe.audio.signal import compute_mean_power
from bwe.augment.channel import CHANNELS, TELEPHONE_CODECS, Channel
from bwe.augment.codecs import Codec
from bwe.augment.stages import AddNoise, BandPass, ClipPeaks, Decimate, DropPackets, Interpolate
from bwe.augment.transforms import Resample, Speed

_CODEC_PROBABILITIES = {
    "g711": 0.3,
    "g711a": 0.1,
    "g726": 0.08,
    "gsm": 0.2,
    "g723": 0.17,
    "opus": 0.15,
}
"""AMR is omitted, so that it remains a test of an unseen codec."""
_SEED_COUNT = 1 << 31


def sample_channel(rng: np.random.Generator) -> Channel:
    """Return a channel whose output is at 16 kHz: a telephone call, a low-pass filter or MP3."""
    stages: list[Transform] = []
    if rng.random() < 0.15:
        snr_db, slope_db = rng.uniform(12, 35), rng.uniform(-6, 0)
        stages.append(AddNoise(snr_db, slope_db, int(rng.integers(_SEED_COUNT))))
    if rng.random() < 0.06:
        stages.append(ClipPeaks(10 ** rng.uniform(-3, -1.1)))
    match rng.choice(["call", "low-pass", "mp3"], p=[0.88, 0.08, 0.04]):
        case "call":
            stages.append(sample_telephone_channel(rng))
            if rng.random() < 0.93:
                stages.append(Resample(WIDEBAND_RATE))
            else:
                stages.append(Interpolate(rng.random() < 0.7))
        case "low-pass":
            stages.append(BandPass(0, 100 * int(rng.integers(40, 71)), 129))
        case "mp3":
            stages.append(Codec("mp3", WIDEBAND_RATE, rng.uniform(9.5, 26)))
    return Channel(tuple(stages))


def sample_telephone_channel(
    rng: np.random.Generator, codec_probabilities: Mapping[str, float] = _CODEC_PROBABILITIES
) -> Channel:
    """Return an 8 kHz channel: a band-pass filter, up to two codecs in tandem and packet loss."""
    stages: list[Transform] = [Resample(NARROWBAND_RATE)]
    if rng.random() < 0.1:  # A short anti-aliasing filter passes aliases.
        high_hz, tap_count = 100 * int(rng.integers(35, 41)), int(rng.choice([9, 33]))
        stages = [BandPass(0, high_hz, tap_count), Decimate()]
    if rng.random() < 0.88:
        low_hz = int(np.clip(rng.normal(250, 60), 50, 400))
        high_hz = int(np.clip(rng.normal(3450, 150), 2800, 3900)) if rng.random() < 0.9 else 2800
        tap_count = int(rng.choice([81, 161, 161, 321]))
        stages.append(BandPass(round(low_hz, -1), round(high_hz, -1), tap_count))
    codec_count = rng.choice(3, p=[0.12, 0.7, 0.18])
    names = rng.choice(list(codec_probabilities), codec_count, p=list(codec_probabilities.values()))
    stages += [TELEPHONE_CODECS[name] for name in names]
    if rng.random() < 0.08:
        probability, gain = rng.uniform(0.01, 0.08), float(rng.choice([0, 0.7]))
        stages.append(DropPackets(probability, gain, int(rng.integers(_SEED_COUNT))))
    return Channel(tuple(stages))


def sample_resampling_channel(rng: np.random.Generator) -> Channel:
    """Return an 8 kHz channel with no codec: `plain`, or a resampler with another cut-off."""
    if rng.random() < 0.75:
        return CHANNELS["plain"]
    high_hz, tap_count = 50 * int(rng.integers(70, 81)), int(rng.choice([33, 65, 129]))
    return Channel((BandPass(0, high_hz, tap_count), Decimate()))


def sample_chunk(
    clip: np.ndarray, length: int, rng: np.random.Generator, speed: float = 1
) -> Audio:
    """Return `length` samples of `clip` at `speed`, from a random start. A short clip repeats."""
    source_length = length if speed == 1 else int(length * speed) + 2
    start = rng.integers(max(len(clip) - source_length, 0) + 1)
    audio = Audio(np.resize(clip[start : start + source_length], source_length), WIDEBAND_RATE)
    return audio if speed == 1 else Audio(Speed(speed)(audio).samples[:length], WIDEBAND_RATE)


def scale_to_level(audio: Audio, level_db: float) -> Audio:
    """Scale `audio` to an RMS of `level_db` dBFS."""
    gain = 10 ** (level_db / 20) / np.sqrt(compute_mean_power(audio.samples) + 1e-12)
    return Audio(audio.samples * np.float32(gain), audio.rate)
