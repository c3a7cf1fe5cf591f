"""Level normalisation and 16-bit quantisation, which precede all analysis."""

import numpy as np

from bwe.audio.bandwidth import has_constant_level
from bwe.audio.blocks import concatenate_blocks, split_blocks
from bwe.audio.signal import Audio, compute_active_level

MIN_LEVEL_DB, TARGET_LEVEL_DB = -45, -26


def normalise_level(audio: Audio) -> Audio:
    """Quantise to 16 bits. Speech below `MIN_LEVEL_DB` is first amplified to `TARGET_LEVEL_DB`.

    Both levels are in dBFS. The VAD threshold and the dither are absolute, so they would discard
    or mask much of such low-level speech.
    """
    if 0 < (level := compute_active_level(audio)) < 10 ** (MIN_LEVEL_DB / 20):
        gain = np.float32(min(10 ** (TARGET_LEVEL_DB / 20) / level, 1e9))
        samples = concatenate_blocks(block * gain for block in split_blocks(audio.samples))
        amplified = Audio(samples, audio.rate)
        audio = audio if has_constant_level(amplified) else amplified
    return audio.quantise()
