"""Finding audio that two recordings share, such as a recorded prompt or a converted copy.

Each frame is hashed as in Haitsma and Kalker (ISMIR 2002). Equal half-hashes vote for time
offsets, and the bit error rate along each offset verifies it, so the cost is linear in duration.
"""

from typing import NamedTuple

import numpy as np

from bwe.audio import NARROWBAND_RATE
from bwe.audio.blocks import concatenate_blocks, split_blocks
from bwe.audio.segments import Segments, find_runs
from bwe.audio.spectra import compute_power, compute_rfft, create_hann_window, split_frames

DUPLICATE_FRACTION = 0.85
"""If this much of a file's speech is shared, it is a copy or an excerpt of the other."""
NO_SPANS = np.zeros((0, 2))
_FRAME_SIZE, _HOP_SIZE = 512, 64  # 64 ms, every 8 ms
_HOP_SECONDS = _HOP_SIZE / NARROWBAND_RATE
_BAND_EDGES = 22 + 4 * np.arange(34)  # 33 bands of 62.5 Hz from 340 Hz, which resolve harmonics.
_DELTA_FRAMES = 4
_WINDOW_FRAMES = 125
_MIN_BIT_AGREEMENT = 0.64
_MIN_VOTES, _MAX_HASH_REPEATS = 2, 16
_MARGIN_FRAMES = 30


class FrameHashes(NamedTuple):
    """One 32-bit hash for each 8 ms of a recording, and a mask of the frames that are speech."""

    values: np.ndarray
    is_speech: np.ndarray

    @classmethod
    def from_speech(cls, speech: Segments) -> FrameHashes:
        samples = speech.audio.resample(NARROWBAND_RATE).samples
        frames = split_frames(samples, _FRAME_SIZE, _HOP_SIZE)
        slopes = concatenate_blocks(map(_compute_slopes, split_blocks(frames, 4096)))
        bits = slopes[_DELTA_FRAMES:] > slopes[:-_DELTA_FRAMES]
        values = np.packbits(bits, axis=1).view(np.uint32).ravel()
        times = np.arange(len(values)) * _HOP_SECONDS + _FRAME_SIZE / 2 / NARROWBAND_RATE
        boundaries = speech.spans.ravel() / speech.audio.rate
        return cls(values, np.searchsorted(boundaries, times) % 2 == 1)


class SharedAudio(NamedTuple):
    """`spans` are in seconds, shaped (spans, 2). `fraction` is that of the recording's speech."""

    spans: np.ndarray
    fraction: float


def find_shared_audio(first: FrameHashes, second: FrameHashes) -> tuple[SharedAudio, SharedAudio]:
    """Return the parts of each recording that also occur in the other, for a second or longer."""
    masks = np.zeros(len(first.values), bool), np.zeros(len(second.values), bool)
    for offset, start, end in _find_candidates(first, second):
        start = max(start - _WINDOW_FRAMES, 0, -offset)
        end = min(end + _WINDOW_FRAMES, len(masks[0]), len(masks[1]) - offset)
        a, b = slice(start, end), slice(start + offset, end + offset)
        agreement = 1 - np.bitwise_count(first.values[a] ^ second.values[b]) / 32
        is_speech = first.is_speech[a] & second.is_speech[b]
        is_match = _verify_match(np.where(is_speech, agreement, 0.5))
        masks[0][a] |= is_match
        masks[1][b] |= is_match
    return _describe_mask(masks[0], first), _describe_mask(masks[1], second)


def _compute_slopes(frames: np.ndarray) -> np.ndarray:
    """Return the log energy differences of adjacent bands, shaped (frames, 32)."""
    power = compute_power(compute_rfft(frames * create_hann_window(_FRAME_SIZE)))
    bands = np.add.reduceat(power[:, : _BAND_EDGES[-1]], _BAND_EDGES[:-1], axis=1)
    return np.diff(np.log(bands + 1e-12), axis=1)


def _find_candidates(first: FrameHashes, second: FrameHashes) -> list[list[int]]:
    """Return (offset, start, end) for each run of votes. `start` and `end` index `first`."""
    (frames, keys), (other_frames, other_keys) = map(_list_keys, (first, second))
    order = np.argsort(other_keys)
    starts, ends = (np.searchsorted(other_keys[order], keys, side) for side in ("left", "right"))
    counts = np.minimum(ends - starts, _MAX_HASH_REPEATS)
    matches = np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
    frames = frames.repeat(counts)
    offsets = other_frames[order[matches]] - frames
    order = np.lexsort((frames, offsets))
    frames, offsets = frames[order], offsets[order]
    runs = find_runs((np.diff(offsets) == 0) & (np.diff(frames) < _WINDOW_FRAMES))
    firsts, lasts = runs[runs[:, 1] - runs[:, 0] + 1 >= _MIN_VOTES].T
    return np.column_stack([offsets[firsts], frames[firsts], frames[lasts]]).tolist()


def _list_keys(hashes: FrameHashes) -> tuple[np.ndarray, np.ndarray]:
    """Return each speech frame twice, with the low and the high half of its hash as the key."""
    frames = np.flatnonzero(hashes.is_speech)
    values = hashes.values[frames]
    return np.tile(frames, 2), np.concatenate([values & 0xFFFF, values >> 16 | 0x10000])


def _verify_match(agreement: np.ndarray) -> np.ndarray:
    """Return a mask of the frames that match, within windows whose mean `agreement` is high."""
    if len(agreement) < _WINDOW_FRAMES:
        return np.zeros(len(agreement), bool)
    window = np.ones(_WINDOW_FRAMES)
    is_high = np.convolve(agreement, window, "valid") > _MIN_BIT_AGREEMENT * _WINDOW_FRAMES
    mask = np.zeros(len(agreement), bool)
    for start, end in find_runs(np.convolve(is_high, window) > 0):
        # Trim to the run's best segment: the one with the most agreement above the midpoint.
        excess = agreement[start:end] - (0.5 + agreement[start:end].mean()) / 2
        sums = np.append(0, excess.cumsum())
        last = (sums - np.minimum.accumulate(sums)).argmax()
        mask[start + sums[: last + 1].argmin() : start + last] = True
    return mask


def _describe_mask(mask: np.ndarray, hashes: FrameHashes) -> SharedAudio:
    if not mask.any():
        return SharedAudio(NO_SPANS, 0)
    margin = _MARGIN_FRAMES
    mask = np.convolve(np.pad(mask, margin), np.ones(2 * margin + 1), "valid") > 0
    return SharedAudio(find_runs(mask) * _HOP_SECONDS, float(mask[hashes.is_speech].mean()))
