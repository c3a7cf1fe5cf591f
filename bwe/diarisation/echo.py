"""Detecting the frames of an audio channel that contain the echo of another audio channel."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bwe.audio.blocks import concatenate_blocks, split_blocks
from bwe.audio.segments import fill_gaps
from bwe.audio.signal import NARROWBAND_RATE, Audio, fit_length
from bwe.features.speech import FRAME_SECONDS

_MAX_DELAY_FRAMES = 16
_LEAD_FRAMES, _TAIL_FRAMES = 2, 4
_MARGIN_DB = 12
_MIN_RUN_FRAMES = 6


def compute_levels_db(audio: Audio, frame_count: int) -> np.ndarray:
    """Return the level of each detector frame, in dBFS."""
    audio = audio.resample(NARROWBAND_RATE)
    frame_size = round(FRAME_SECONDS * audio.rate)
    frames = fit_length(audio.samples, frame_size * frame_count).reshape(frame_count, -1)
    energies = concatenate_blocks(np.vecdot(block, block) for block in split_blocks(frames, 4096))
    return 10 * np.log10(energies / frame_size + 1e-10)


def _delay_frames(values: np.ndarray, frame_count: int) -> np.ndarray:
    return np.pad(values, (frame_count, 0), "edge")[: len(values)]


def _compute_running_max(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, (_TAIL_FRAMES, _LEAD_FRAMES), "edge")
    return sliding_window_view(padded, _TAIL_FRAMES + _LEAD_FRAMES + 1).max(axis=1)


def _estimate_delay(near_db: np.ndarray, far_db: np.ndarray) -> int:
    near_slope, far_slope = np.diff(near_db, prepend=near_db[0]), np.diff(far_db, prepend=far_db[0])
    return max(range(_MAX_DELAY_FRAMES), key=lambda lag: near_slope @ _delay_frames(far_slope, lag))


def correlate_levels(near_db: np.ndarray, far_db: np.ndarray, mask: np.ndarray) -> float:
    """Return how closely the near end's level changes follow the far end's in the frames `mask`."""
    delayed_db = _delay_frames(far_db, _estimate_delay(near_db, far_db))
    near, far = (np.diff(levels, prepend=levels[0])[mask] for levels in (near_db, delayed_db))
    return float(near @ far / (np.linalg.norm(near) * np.linalg.norm(far) + 1e-9))


def find_echo(near_db: np.ndarray, far_db: np.ndarray, far_is_active: np.ndarray) -> np.ndarray:
    """Return a mask of the detector frames in which the near end is an echo of the far end.

    The echo path's delay and loss are estimated from the frame levels. Speech that is well above
    the predicted echo is double talk, and is not masked.
    """
    delay = _estimate_delay(near_db, far_db)
    gain_db = _compute_running_max(near_db) - _compute_running_max(_delay_frames(far_db, delay))
    mask = _compute_running_max(_delay_frames(far_is_active, delay)) & (gain_db < 0)
    if not mask.any():
        return mask
    mask &= gain_db < np.median(gain_db[mask]) + _MARGIN_DB
    return ~fill_gaps(~fill_gaps(mask, _MIN_RUN_FRAMES), _MIN_RUN_FRAMES)
