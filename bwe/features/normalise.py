"""Processing of stored features before a network: deltas, then sliding mean normalisation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bwe.audio.blocks import apply_in_blocks, concatenate_blocks, split_blocks
from bwe.audio.spectra import split_frames
from bwe.util.options import added_option, require_choice, validate_option

DELTA_KERNEL = np.arange(-2, 3) / 10  # Least-squares slope over five frames.
_BLOCK_FRAMES = 30000
FeatureArray = Any
"""An array or a tensor."""


def add_deltas(features: np.ndarray, order: int) -> np.ndarray:
    """Append time derivatives up to `order`, as Kaldi's add-deltas does."""
    blocks, kernel = [features], np.ones(1)
    for _ in range(order):
        kernel = np.convolve(kernel, DELTA_KERNEL)
        frame_indices = np.pad(np.arange(len(features)), len(kernel) // 2, "edge")
        windows = features[split_frames(frame_indices, len(kernel), 1)]
        blocks.append(kernel.astype(np.float32) @ windows)
    return np.hstack(blocks) if order else features


def compute_sliding_means(features: np.ndarray, window: int) -> np.ndarray:
    """Return the mean over `window` frames centred on each frame, shaped like `features`.

    At the edges the window is shifted inward, not shortened.
    """
    frame_count = len(features)
    window = min(window, frame_count)
    cumulative_sums = np.zeros((frame_count + 1, features.shape[1]))
    np.cumsum(features, axis=0, dtype=np.float64, out=cumulative_sums[1:])
    window_sums = cumulative_sums[window:] - cumulative_sums[: frame_count + 1 - window]
    means = window_sums.astype(np.float32) / window
    return means[np.clip(np.arange(frame_count) - window // 2, 0, frame_count - window)]


@dataclass(frozen=True)
class Normaliser:
    """The options of conf/normalise.conf."""

    delta_order: int = 0
    cmn_window: int = 300
    subtract: str = added_option("each")

    def __post_init__(self) -> None:
        require_choice("--subtract", self.subtract, ("each", "first", "common"))
        validate_option(0 <= self.delta_order <= 3, "delta_order", "from 0 to 3")
        validate_option(self.cmn_window >= 2, "cmn_window", "2 frames or more")

    @property
    def context_frames(self) -> int:
        """The number of frames on each side that can affect a frame's output."""
        return self.cmn_window + 2 * self.delta_order

    def __call__(self, features: np.ndarray) -> np.ndarray:
        order, window = self.delta_order, self.cmn_window
        if order:
            features = apply_in_blocks(
                lambda x: add_deltas(x, order), features, 2 * order, _BLOCK_FRAMES
            )
        if _BLOCK_FRAMES < len(features) <= window:
            sums = [
                self.select_cmn_component(b).sum(axis=0, dtype=np.float64)
                for b in split_blocks(features, _BLOCK_FRAMES)
            ]
            mean = (np.sum(sums, axis=0) / len(features)).astype(np.float32)
            return concatenate_blocks(
                block - mean for block in split_blocks(features, _BLOCK_FRAMES)
            )
        return apply_in_blocks(
            lambda x: x - compute_sliding_means(self.select_cmn_component(x), window),
            features,
            window,
            _BLOCK_FRAMES,
        )

    def select_cmn_component(self, features: FeatureArray) -> FeatureArray:
        """Return the component of `features` whose mean is subtracted, according to `subtract`.

        This is either all features, or only the component that depends on the recording's gain.
        """
        if self.subtract == "each":
            return features
        if self.subtract == "common":  # Column 0 of filterbanks is the frame's energy.
            return features[..., 1:].mean(-1)[..., None]
        level = features * 0
        level[..., 0] = features[..., 0]
        return level
