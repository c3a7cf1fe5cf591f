"""A set's embeddings with their labels, and their file format."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from bwe.backend.scorer import EmbeddingSample
from bwe.training.weights import load_weights, save_weights, translate_load_errors

_TEXT_COLUMNS = "bands", "speakers", "sessions"
_ARRAY_COLUMNS = {
    "clips": "clip_indices",
    "seconds": "seconds",
    "vectors": "embeddings",
    "traits": "acoustic_features",
}
"""Maps the file's keys to the fields."""


@dataclass(frozen=True)
class EmbeddedClips:
    """Columns with one row for each clip in each band. `seconds` is the net speech.

    `embeddings` is shaped (rows, dim), and `acoustic_features` (rows, features).
    """

    bands: np.ndarray
    speakers: np.ndarray
    sessions: np.ndarray
    clip_indices: np.ndarray
    seconds: np.ndarray
    embeddings: np.ndarray
    acoustic_features: np.ndarray
    """Empty, except in a calibration set of the current version."""

    @classmethod
    def concatenate(cls, parts: Sequence[EmbeddedClips]) -> EmbeddedClips:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def __len__(self) -> int:
        return len(self.clip_indices)

    def select(self, mask: np.ndarray) -> EmbeddedClips:
        return EmbeddedClips(*(getattr(self, field.name)[mask] for field in fields(self)))

    def select_speakers(self, speakers: Collection[str], *, invert: bool = False) -> EmbeddedClips:
        return self.select(np.isin(self.speakers, list(speakers), invert=invert))

    @property
    def speaker_names(self) -> set[str]:
        return set(self.speakers.tolist()) - {""}

    @property
    def sample(self) -> EmbeddingSample:
        return EmbeddingSample(
            self.embeddings, self.speakers.tolist() if self.speaker_names else ()
        )

    @property
    def session_rows(self) -> list[list[int]]:
        rows: dict[tuple[str, str], list[int]] = {}
        for row, session in enumerate(zip(self.speakers, self.sessions, strict=True)):
            rows.setdefault(session, []).append(row)
        return list(rows.values())

    @property
    def has_one_session(self) -> bool:
        """Whether every speaker has only one session."""
        return len(self.session_rows) == len(self.speaker_names)

    def average_clips(self, count: int) -> EmbeddedClips:
        """Average each session's embeddings in disjoint groups of at least `count`, or else all.

        A group keeps the other columns of its first clip.
        """
        if count == 1 or not len(self):
            return self
        groups = [
            group
            for rows in self.session_rows
            for group in np.array_split(rows, max(len(rows) // count, 1))
        ]
        means = np.array([self.embeddings[group].mean(axis=0) for group in groups])
        return replace(self.select(np.array([group[0] for group in groups])), embeddings=means)

    def describe(self) -> str:
        clips = f"{len(set(self.clip_indices.tolist()))} clips"
        if not self.speaker_names:
            return f"{clips}, unlabelled"
        return f"{clips} of {len(self.speaker_names)} speakers in {len(self.session_rows)} sessions"

    def save(self, path: Path, metadata: dict[str, Any]) -> None:
        texts = {name: getattr(self, name).tolist() for name in _TEXT_COLUMNS}
        arrays = {key: getattr(self, name) for key, name in _ARRAY_COLUMNS.items()}
        save_weights(path, "vector set", arrays, metadata | {"rows": texts})

    @classmethod
    def load(cls, path: Path) -> tuple[EmbeddedClips, dict[str, Any]]:
        arrays, metadata = load_weights(path, "vector set")
        with translate_load_errors(path):
            arrays.setdefault("traits", np.zeros((len(arrays["clips"]), 0), np.float32))
            texts = {name: np.array(column) for name, column in metadata.pop("rows").items()}
            columns = {name: arrays[key] for key, name in _ARRAY_COLUMNS.items()}
            return cls(**columns, **texts), metadata
