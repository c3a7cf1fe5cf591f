"""Voice activity detection from frame energy, as in Kaldi's compute-vad."""

from dataclasses import dataclass

import numpy as np

from bwe.audio.blocks import concatenate_blocks, split_blocks
from bwe.util.options import validate_option


@dataclass(frozen=True)
class EnergyVad:
    """The options of conf/vad.conf, with Kaldi's names and defaults."""

    vad_energy_threshold: float = 5.0
    vad_energy_mean_scale: float = 0.5
    vad_frames_context: int = 0
    vad_proportion_threshold: float = 0.6

    version = 1

    def __post_init__(self) -> None:
        validate_option(self.vad_frames_context >= 0, "vad_frames_context", "0 or more")
        validate_option(
            0 < self.vad_proportion_threshold < 1, "vad_proportion_threshold", "within 0–1"
        )

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Return True for each voiced frame. Column 0 of `features` is the log energy."""
        energy = concatenate_blocks(block[:, 0].copy() for block in split_blocks(features, 30000))
        frame_count = len(features)
        mean_energy = energy.sum(dtype=np.float64) / max(frame_count, 1)
        threshold = self.vad_energy_threshold + self.vad_energy_mean_scale * mean_energy
        cumulative_counts = np.concatenate([[0], np.cumsum(energy > threshold)])
        window_starts = np.maximum(np.arange(frame_count) - self.vad_frames_context, 0)
        window_ends = np.minimum(np.arange(frame_count) + self.vad_frames_context + 1, frame_count)
        voiced_counts = cumulative_counts[window_ends] - cumulative_counts[window_starts]
        return voiced_counts >= (window_ends - window_starts) * self.vad_proportion_threshold
