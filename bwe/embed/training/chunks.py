"""Training chunks, read on demand from the feature archives."""

from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bwe.data.ark import read_array
from bwe.embed.settings import TdnnSettings
from bwe.errors import BweError
from bwe.features import Normaliser

_TABLE_NAMES = ("feats.scp", "vad.scp", "utt2spk", "utt2clean")


def _iterate_rows(data_dir: Path, table_name: str) -> Iterator[list[str]]:
    with (data_dir / table_name).open(encoding="utf-8") as file:
        yield from (line.rstrip("\n").split(" ", 1) for line in file)


class ChunkSampler:
    """Samples chunks of voiced, normalised frames from a data dir that the recipe wrote.

    The tables have the same key order, so they are read in lockstep. The index takes 48 bytes per
    clip.
    """

    def __init__(self, data_dir: Path, normaliser: Normaliser, settings: TdnnSettings) -> None:
        self._data_dir, self._normaliser = data_dir, normaliser
        ark_indices: dict[str, int] = {}
        speaker_indices: dict[str, int] = {}
        index_values = array("q")
        rows = zip(*(_iterate_rows(data_dir, name) for name in _TABLE_NAMES), strict=True)
        for (utt, feats_entry), (_, vad_entry), (_, speaker), (_, clean_utt) in rows:
            is_candidate = settings.augmented or utt == clean_utt
            index_values.append(int(read_array(vad_entry).sum()) if is_candidate else -1)
            index_values.append(speaker_indices.setdefault(speaker, len(speaker_indices)))
            for path, _, offset in (feats_entry.rpartition(":"), vad_entry.rpartition(":")):
                index_values.extend((ark_indices.setdefault(path, len(ark_indices)), int(offset)))
        self._ark_paths = list(ark_indices)
        self._index = np.frombuffer(index_values, np.int64).reshape(-1, 6)
        frame_counts, labels = self._index[:, :2].T
        min_frames = max(settings.min_chunk, settings.min_frames)
        used_mask = frame_counts >= min_frames
        clip_counts = np.bincount(labels[used_mask], minlength=len(speaker_indices))
        used_mask &= clip_counts[labels] >= settings.min_clips
        self.candidate_count = int((frame_counts >= 0).sum())
        self._unused_mask = (frame_counts >= 0) & ~used_mask
        used_rows = np.flatnonzero(used_mask)
        self._sorted_rows = used_rows[np.argsort(frame_counts[used_rows], kind="stable")]
        self.frame_counts = frame_counts[self._sorted_rows]
        self._cumulative_frame_counts = np.cumsum(self.frame_counts)
        used_labels, self._labels = np.unique(labels[self._sorted_rows], return_inverse=True)
        self.speakers = np.array(list(speaker_indices))[used_labels]
        if len(self.speakers) < 2:
            raise BweError(
                f"fewer than two training speakers have {settings.min_clips} clip(s) with "
                f"{min_frames} frames of speech; add longer clips, or lower --min-chunk, "
                "--min-frames and --min-clips in the extractor's conf file"
            )

    def list_unused_utts(self) -> list[str]:
        """Return the ids of clips that are too short or whose speaker has too few clips."""
        utts = (utt for utt, _ in _iterate_rows(self._data_dir, "utt2spk"))
        return [utt for utt, is_unused in zip(utts, self._unused_mask, strict=True) if is_unused]

    def sample_batch(
        self, rng: np.random.Generator, batch_size: int, chunk_frames: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return chunks, (batch_size, chunk_frames, dim), and speaker indices, (batch_size,).

        A clip is sampled with probability proportional to its voiced frame count.
        """
        first_eligible = np.searchsorted(self.frame_counts, chunk_frames)
        frame_offsets = rng.integers(
            self._cumulative_frame_counts[first_eligible] - self.frame_counts[first_eligible],
            self._cumulative_frame_counts[-1],
            batch_size,
        )
        clip_indices = np.searchsorted(self._cumulative_frame_counts, frame_offsets, "right")
        chunks = [self._read_chunk(clip_index, rng, chunk_frames) for clip_index in clip_indices]
        return np.stack(chunks), self._labels[clip_indices]

    def _read_chunk(
        self, clip_index: int, rng: np.random.Generator, chunk_frames: int
    ) -> np.ndarray:
        ark_locations = self._index[self._sorted_rows[clip_index], 2:].reshape(2, 2)
        feats_entry, vad_entry = (
            f"{self._ark_paths[ark_index]}:{offset}" for ark_index, offset in ark_locations
        )
        voiced_indices = np.flatnonzero(read_array(vad_entry))
        start = rng.integers(len(voiced_indices) - chunk_frames + 1)
        chunk_indices = voiced_indices[start : start + chunk_frames]
        context_frames = self._normaliser.context_frames
        first_frame = max(chunk_indices[0] - context_frames, 0)
        end_frame = chunk_indices[-1] + context_frames + 1
        features = read_array(feats_entry, slice(first_frame, end_frame))
        return self._normaliser(features)[chunk_indices - first_frame]
