"""Segments of a recording, stored as sample indices."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from bwe.audio.blocks import concatenate_blocks, split_blocks
from bwe.audio.signal import Audio


def find_runs(mask: np.ndarray) -> np.ndarray:
    """Return the [start, end) indices of each run of True in `mask`, shaped (runs, 2)."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def fill_gaps(mask: np.ndarray, min_gap: int) -> np.ndarray:
    """Return `mask` with True in each gap between two runs that is shorter than `min_gap`."""
    filled_mask = mask.copy()
    for start, end in find_runs(mask).ravel()[1:-1].reshape(-1, 2):
        filled_mask[start:end] = end - start < min_gap
    return filled_mask


def merge_spans(spans: np.ndarray) -> np.ndarray:
    """Return the union of `spans` as sorted, disjoint spans, shaped (spans, 2)."""
    starts, ends = np.sort(spans.reshape(-1, 2), axis=0).T
    is_gap = starts[1:] > ends[:-1]
    is_first, is_last = (np.insert(is_gap, i, True)[: len(starts)] for i in (0, len(is_gap)))
    return np.column_stack([starts[is_first], ends[is_last]])


@dataclass(frozen=True)
class Segments:
    """`spans` holds sorted, disjoint [start, end) sample indices of `audio`, shaped (spans, 2)."""

    audio: Audio
    spans: np.ndarray

    @property
    def duration_seconds(self) -> float:
        return float(np.diff(self.spans).sum() / self.audio.rate)

    def concatenate(self) -> Audio:
        """Return the concatenated samples of all spans. The result is empty if `spans` is."""
        samples = self.audio.samples
        blocks = (block for start, end in self.spans for block in split_blocks(samples[start:end]))
        return Audio(concatenate_blocks(chain([samples[:0]], blocks)), self.audio.rate)

    def intersect(self, spans: np.ndarray) -> Segments:
        """Return the intersection with `spans`, which must also be sorted and disjoint."""
        start_indices = np.searchsorted(self.spans[:, 1], spans[:, 0], "right")
        end_indices = np.searchsorted(self.spans[:, 0], spans[:, 1])
        intersections = (
            self.spans[start:end].clip(*span)
            for start, end, span in zip(start_indices, end_indices, spans, strict=True)
        )
        return Segments(self.audio, np.vstack([self.spans[:0], *intersections]))

    def select_seconds(self, spans: np.ndarray, *, invert: bool = False) -> Segments:
        """Return the parts inside or outside `spans`, which are in seconds and may overlap."""
        boundaries = merge_spans(np.rint(spans * self.audio.rate).astype(int)).ravel()
        if invert:
            end = max(len(self.audio.samples), boundaries.max(initial=0))
            boundaries = np.concatenate([[0], boundaries, [end]])
        selected = self.intersect(boundaries.reshape(-1, 2)).spans
        return Segments(self.audio, selected[selected[:, 0] < selected[:, 1]])

    def to_seconds(self) -> np.ndarray:
        return self.spans / self.audio.rate

    def mute_rest(self) -> Audio:
        """Return `audio` with zeros outside the spans."""
        parts = np.split(self.audio.samples, self.spans.ravel())
        blocks = (
            block if index % 2 else np.zeros_like(block)
            for index, part in enumerate(parts)
            for block in split_blocks(part)
        )
        return Audio(concatenate_blocks(blocks), self.audio.rate)
