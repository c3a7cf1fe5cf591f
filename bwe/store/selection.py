"""Choosing the enrolled speaker among the parties of that speaker's recordings."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from bwe.backend.transforms import EmbeddingTransform, normalise_length
from bwe.diarisation.clustering import WINDOW_SECONDS

_MAX_DISTANCES = 1.3, 2.2, 0.8  # Of one speaker, where 0, 1 or 2 of the recordings are narrowband.
_MIN_MARGIN, _SAME_SPEAKER_DISTANCE = 0.3, 0.5  # In units of `_MAX_DISTANCES`.
_MISMATCH_MESSAGE = (
    "does not match {other}; remove other speakers' recordings, or pass --no-check if all are of "
    "one speaker"
)
_AMBIGUOUS_MESSAGE = (
    "contains {count} speakers, and the other recordings do not identify the one to enrol; "
    "add a recording of that speaker alone, or select an audio channel with --audio-channel"
)


class PartySummary(NamedTuple):
    """The fields of a `Party` that comparing it needs."""

    embedding: np.ndarray
    speech_seconds: float
    is_narrowband: bool
    window_noise: float = 0


class Selection(NamedTuple):
    """The index of the speaker's party in each accepted recording, and why others are rejected."""

    party_indices: dict[str, int]
    problems: dict[str, str]


def _compute_distances(summaries: Sequence[PartySummary], whiten: EmbeddingTransform) -> np.ndarray:
    """Return pairwise distances, scaled so that 1 is the maximum within one speaker.

    The unit is the noise of the parties' windows, so no calibration is needed. If all parties are
    too short to estimate that noise, the distances are 0.
    """
    embeddings, seconds, is_narrowband, noises = map(np.array, zip(*summaries, strict=True))
    if not noises.any():
        return np.zeros((len(summaries), len(summaries)))
    noise = np.average(noises, weights=seconds * (noises > 0))
    unit, duration_noise = normalise_length(whiten(embeddings)), WINDOW_SECONDS / seconds
    distances = (1 - unit @ unit.T) / noise - (duration_noise[:, None] + duration_noise) / 2
    narrowband_counts = is_narrowband[:, None].astype(int) + is_narrowband
    return distances.clip(0) / np.take(_MAX_DISTANCES, narrowband_counts)


def select_parties(
    recordings: Mapping[str, Sequence[PartySummary]],
    enrolled: PartySummary | None,
    whiten: EmbeddingTransform,
) -> Selection:
    """Find one speaker in `recordings`, which are keyed by name and have at least one party each.

    `enrolled` is that speaker's mean stored embedding. `whiten` is the diariser's transform.
    """
    summaries = [party for parties in recordings.values() for party in parties]
    if not summaries:
        return Selection({}, {})
    ends = np.cumsum([len(parties) for parties in recordings.values()])
    rows = dict(zip(recordings, np.split(np.arange(len(summaries)), ends[:-1]), strict=True))
    names = {int(indices[0]): name for name, indices in rows.items() if len(indices) == 1}
    if enrolled:
        names[len(summaries)] = "the speaker's enrolment"
    distances = _compute_distances([*summaries, enrolled] if enrolled else summaries, whiten)
    groups = _group_references(distances, list(names))
    if len(groups) > 1:
        conflicting_rows = {
            row: groups[index - 1][0] for index, group in enumerate(groups) for row in group
        }
        problems = {
            name: _AMBIGUOUS_MESSAGE.format(count=len(indices)) for name, indices in rows.items()
        }
        for row in conflicting_rows.keys() - {len(summaries)}:
            problems[names[row]] = _MISMATCH_MESSAGE.format(other=names[conflicting_rows[row]])
        return Selection({}, problems)
    references = list(names) or _find_common_party(distances, list(rows.values()))
    selection = Selection({}, {})
    for name, indices in rows.items():
        index = _choose_party(distances[np.ix_(indices, references)]) if references else None
        if index is None:
            selection.problems[name] = _AMBIGUOUS_MESSAGE.format(count=len(indices))
        else:
            selection.party_indices[name] = index
    return selection


def _group_references(distances: np.ndarray, rows: list[int]) -> list[list[int]]:
    """Return `rows` in groups of one speaker each, by average linkage."""
    if len(rows) < 2:
        return [rows]
    from scipy.cluster.hierarchy import fcluster, linkage

    condensed = distances[np.ix_(rows, rows)][np.triu_indices(len(rows), 1)]
    labels = fcluster(linkage(condensed, "average"), 1, "distance")
    return [np.array(rows)[labels == label].tolist() for label in dict.fromkeys(labels)]


def _choose_party(distances: np.ndarray) -> int | None:
    """Return the party that clearly matches; `distances` is shaped (parties, references).

    Two parties that both match closely are one speaker whom the diariser split.
    """
    if len(distances) == 1:
        return 0
    best, second, *_ = np.sort(means := distances.mean(axis=1))
    is_unambiguous = second - best >= _MIN_MARGIN or second <= _SAME_SPEAKER_DISTANCE
    return int(means.argmin()) if best <= 1 and is_unambiguous else None


def _find_common_party(distances: np.ndarray, recordings: list[np.ndarray]) -> list[int]:
    """Return the one party of the first recording that occurs in all others, if there is one."""
    first, *others = recordings
    max_distances = np.zeros(len(first))
    for (index, row), other in product(enumerate(first), others):
        max_distances[index] = max(max_distances[index], distances[row, other].min())
    best, second, *_ = np.sort(max_distances)
    is_unambiguous = best <= 1 and second - best >= _MIN_MARGIN
    return [int(first[max_distances.argmin()])] if is_unambiguous else []
