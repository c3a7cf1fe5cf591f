"""Finding the speakers of a case file, and keeping the one that the examiner selects."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bwe.audio import Audio
from bwe.audio.segments import Segments, find_runs, merge_spans
from bwe.data.rttm import RttmTurn
from bwe.diarisation.echo import compute_levels_db, correlate_levels, find_echo
from bwe.diarisation.parties import MIN_SPEECH_SECONDS, Diariser
from bwe.errors import BweError
from bwe.features.speech import FRAME_SECONDS
from bwe.forensic.speech import find_speech

_MAX_LISTED_TURNS = 4
_MIN_ECHO_CORRELATION, _MIN_ECHO_LOSS_DB = 0.4, 6  # With less, both parties speak at once.
# False splits of one side of a call are barely distinct, and have little of its speech.
_CERTAIN_SEPARATION, _MINOR_FRACTION = 1.5, 0.25


class Speaker(NamedTuple):
    """`turns` is all of a speaker's time, and `spans` the part that no other speaker may share.

    Both are in seconds, shaped (spans, 2).
    """

    turns: np.ndarray
    spans: np.ndarray
    is_certain: bool = True
    """If not, it may be a false split of the main speaker, and is excluded unless selected."""


@dataclass(frozen=True)
class SpeakerFinder:
    """Takes a file's speakers from `rttm`, which is keyed by recording id, or else diarises it."""

    diariser: Diariser
    rttm: dict[str, list[RttmTurn]] = field(default_factory=dict)

    def find_rttm_id(self, file: str) -> str | None:
        """Return the longest recording id that ends the path `file`, with or without its suffix."""
        path = Path(file).absolute()
        names = (
            "/".join(candidate.parts[index:]).replace(" ", "%20")
            for index in range(1, len(path.parts))
            for candidate in (path, path.with_suffix(""))
        )
        return next((name for name in names if name in self.rttm), None)

    def find_speakers(self, file: str, speech: Segments, audio_channel: int) -> dict[str, Speaker]:
        """Return the speakers by label. It is empty if all of `speech` is one speaker's."""
        if rttm_id := self.find_rttm_id(file):
            return _group_turns(self.rttm[rttm_id], audio_channel)
        if speech.duration_seconds < 2 * MIN_SPEECH_SECONDS:
            return {}
        parties, separation = self.diariser.find_multiple_parties(speech.mute_rest())
        parties = [party for party in parties if party.speech_seconds >= MIN_SPEECH_SECONDS]
        min_fraction = _MINOR_FRACTION if separation < _CERTAIN_SEPARATION else 0
        min_seconds = min_fraction * sum(party.speech_seconds for party in parties)
        rate = self.diariser.extractor.rate
        return {
            str(index): Speaker(np.array(p.turns), p.spans / rate, p.speech_seconds >= min_seconds)
            for index, p in enumerate(parties, 1)
        }


def _group_turns(turns: list[RttmTurn], audio_channel: int) -> dict[str, Speaker]:
    """Overlapped speech belongs to no speaker, unless the speakers have their own channels."""
    if audio_channel and len({turn.audio_channel for turn in turns}) > 1:
        turns = [turn for turn in turns if turn.audio_channel == audio_channel]
    spans: dict[str, list[tuple[float, float]]] = {}
    for turn in sorted(turns, key=lambda turn: turn.start):
        spans.setdefault(turn.speaker, []).append((turn.start, turn.end))
    merged = {label: merge_spans(np.array(times)) for label, times in spans.items()}
    boundaries = np.unique([(turn.start, turn.end) for turn in turns])
    intervals = np.column_stack([boundaries[:-1], boundaries[1:]])
    is_active = {
        label: np.searchsorted(times.ravel(), intervals.mean(axis=1)) % 2 == 1
        for label, times in merged.items()
    }
    is_alone = sum(is_active.values()) == 1
    return {
        label: Speaker(times, intervals[is_active[label] & is_alone])
        for label, times in merged.items()
    }


def select_speakers(speech: Segments, speakers: dict[str, Speaker], labels: str) -> Segments:
    """Return the speech of the comma-separated `labels`, or all of it if there are none."""
    selected = [label.strip() for label in labels.split(",")] if labels else []
    if unknown := [label for label in selected if label not in (speakers or ["1"])]:
        listing = format_speakers(speakers) or "one speaker, 1"
        raise BweError(
            f"has no speaker {unknown[0]!r}, only {listing}; or give its turns in --rttm"
        )
    if not (speakers and selected):
        return speech
    return speech.select_seconds(np.vstack([speakers[label].spans for label in selected]))


def format_speakers(speakers: dict[str, Speaker]) -> str:
    def format_turns(turns: np.ndarray) -> str:
        times = ", ".join(f"{start:.1f}–{end:.1f}" for start, end in turns[:_MAX_LISTED_TURNS])
        more = f" and {len(turns) - _MAX_LISTED_TURNS} more" * (len(turns) > _MAX_LISTED_TURNS)
        return f"at {times} s{more}"

    return "; ".join(f"speaker {label} {format_turns(s.turns)}" for label, s in speakers.items())


def find_echo_spans(audio: Audio, speech: Segments, other_channels: Sequence[Audio]) -> np.ndarray:
    """Return the seconds in which `audio` is an echo of another audio channel, as (spans, 2).

    `speech` is the detected speech of `audio`.
    """
    frame_count = int(audio.duration_seconds / FRAME_SECONDS) + 1
    is_echo, times = np.zeros(frame_count, bool), (np.arange(frame_count) + 0.5) * FRAME_SECONDS

    def build_mask(segments: Segments) -> np.ndarray:
        return np.searchsorted(segments.to_seconds().ravel(), times) % 2 == 1

    for other in other_channels:
        near_db, far_db = (compute_levels_db(x, frame_count) for x in (audio, other))
        mask = find_echo(near_db, far_db, build_mask(find_speech(other).segments))
        echo_speech = mask & build_mask(speech)
        if (
            correlate_levels(near_db, far_db, echo_speech) >= _MIN_ECHO_CORRELATION
            and np.median((far_db - near_db)[echo_speech]) >= _MIN_ECHO_LOSS_DB
        ):
            is_echo |= mask
    return find_runs(is_echo) * FRAME_SECONDS
