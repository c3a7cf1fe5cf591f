"""The extender base class. It adds no high band, and so implements the method `up`."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from bwe.audio import NARROWBAND_RATE, WIDEBAND_RATE, Audio
from bwe.audio.bandwidth import is_narrowband
from bwe.audio.blocks import apply_in_slices, concatenate_blocks, split_blocks
from bwe.audio.signal import fit_length
from bwe.audio.spectra import apply_fir_filter, design_band_pass
from bwe.extend.spectral_gap import fill_spectral_gap, find_gap_start_hz

HIGH_PASS_TAPS = 257


@dataclass(frozen=True)
class Extender:
    """Upsamples, and adds `high_band`. A subclass's fields are its options in conf/bwe.conf."""

    version = 1
    """Increment this in a subclass when its output changes, to invalidate cached results."""

    context_seconds: ClassVar[int | None] = 1
    """The context that `high_band` needs on each side. With None, it gets the whole recording."""

    def __call__(self, audio: Audio) -> Audio:
        """Return 16 kHz audio of the same duration. Wideband audio is only resampled."""
        upsampled = audio.resample(WIDEBAND_RATE)
        if type(self) is Extender or upsampled.is_silent:
            return upsampled
        if audio.rate > NARROWBAND_RATE and not is_narrowband(upsampled):
            return upsampled
        narrowband_length = (len(upsampled.samples) + 1) // 2
        narrowband = fit_length(audio.resample(NARROWBAND_RATE).samples, narrowband_length)
        if start_hz := find_gap_start_hz(narrowband, audio.rate):
            narrowband = fill_spectral_gap(narrowband, start_hz)
            resampled = Audio(narrowband, NARROWBAND_RATE).resample(WIDEBAND_RATE).samples
            upsampled = Audio(fit_length(resampled, len(upsampled.samples)), WIDEBAND_RATE)
        return Audio(self.extend_samples(narrowband, upsampled.samples), WIDEBAND_RATE)

    def extend_samples(self, narrowband: np.ndarray, upsampled: np.ndarray) -> np.ndarray:
        """Return the extended 16 kHz samples. Override this to modify the low band too.

        `narrowband` and `upsampled` are the same audio at 8 kHz and at 16 kHz.
        """
        if self.context_seconds is None:
            high_band = fit_length(self.high_band(narrowband, upsampled), len(upsampled))
            return concatenate_blocks(
                map(np.add, split_blocks(upsampled), split_blocks(high_band), strict=True)
            )

        def extend_block(span: slice) -> np.ndarray:
            upsampled_block = upsampled[span]
            narrowband_block = narrowband[span.start // 2 :][: (len(upsampled_block) + 1) // 2]
            high_band = self.high_band(narrowband_block, upsampled_block)
            return upsampled_block + fit_length(high_band, len(upsampled_block))

        margin = self.context_seconds * WIDEBAND_RATE
        return apply_in_slices(extend_block, len(upsampled), margin=margin)

    def high_band(self, narrow: np.ndarray, up: np.ndarray) -> np.ndarray:
        """Return the 16 kHz signal to add to `up`. `narrow` is the same audio at 8 kHz.

        A long recording is passed in overlapping blocks of about two minutes.
        """
        return np.zeros_like(up)

    def list_model_paths(self) -> list[Path]:
        """Return the paths of the model files that the output depends on."""
        return []


def high_pass(samples: np.ndarray) -> np.ndarray:
    """Pass 4–8 kHz of 16 kHz `samples`, with zero delay and 80 dB attenuation below 3.85 kHz."""
    return apply_fir_filter(samples, design_band_pass(4000, 8000, WIDEBAND_RATE, HIGH_PASS_TAPS))
