"""Each audio channel's speech, without echo, cut into the windows that are clustered."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bwe.audio import Audio
from bwe.audio.bandwidth import is_narrowband
from bwe.audio.level import normalise_level
from bwe.audio.segments import Segments, fill_gaps, find_runs
from bwe.audio.signal import fit_length
from bwe.diarisation.clustering import WINDOW_SECONDS
from bwe.diarisation.echo import compute_levels_db, find_echo
from bwe.embed.extractor import Extractor
from bwe.features.speech import FRAME_SECONDS, SpeechSegments, detect_signal, detect_speech

_MIN_PAUSE_FRAMES = 4  # No window spans a pause, since the speaker often changes there.
_MIN_WINDOW_FRAMES = 8
_WEAK_SPEECH_PROBABILITY = 0.3


class ChannelSpeech(NamedTuple):
    """`windows` holds [start, end) detector frames, shaped (windows, 2).

    `turn_frames` lists the frames of the windows, and the weaker speech around them.
    """

    audio_channel: int
    speech: Segments
    is_narrowband: bool
    windows: np.ndarray
    turn_frames: np.ndarray

    def select(self, frame_spans: np.ndarray) -> Segments:
        return _select_frames(self.speech, frame_spans)


def _select_frames(speech: Segments, frame_spans: np.ndarray) -> Segments:
    return speech.intersect(np.rint(frame_spans * FRAME_SECONDS * speech.audio.rate).astype(int))


def normalise_audio(audio: Audio, rate: int) -> Audio:
    """Return the level-normalised audio at `rate` Hz, which `ChannelSpeech.speech` indexes."""
    return normalise_level(audio).resample(rate).quantise()


def find_channel_speech(
    extractor: Extractor, audio_channels: Sequence[Audio], audio_channel: int
) -> Iterator[ChannelSpeech]:
    """Yield each audio channel that has speech besides echo; or only `audio_channel`, if not 0."""
    # Silero rejects the demo's synthetic speech.
    detect = detect_signal if extractor.is_synthetic else detect_speech
    detections = [detect(normalise_audio(audio, extractor.rate)) for audio in audio_channels]
    frame_count = max(len(detection.is_active) for detection in detections)
    activity = [fit_length(detection.is_active, frame_count) for detection in detections]
    is_mono = len(audio_channels) == 1
    levels_db = [compute_levels_db(audio, frame_count) for audio in audio_channels if not is_mono]
    for near, detection in enumerate(detections):
        if not (is_mono or audio_channel in (0, near + 1)):
            continue
        is_echo = np.zeros(frame_count, bool)
        for far in set(range(len(audio_channels))) - {near}:
            is_echo |= find_echo(levels_db[near], levels_db[far], activity[far])
        if windows := _cut_windows(fill_gaps(activity[near], _MIN_PAUSE_FRAMES) & ~is_echo):
            speech = _select_frames(detection, find_runs(~is_echo))
            is_turn = fit_length(_find_weak_speech(detection), frame_count) & ~is_echo
            for start, end in windows:
                is_turn[start:end] = True
            band, frames = is_narrowband(audio_channels[near]), np.flatnonzero(is_turn)
            yield ChannelSpeech(near + 1, speech, band, np.array(windows), frames)


def _find_weak_speech(detection: SpeechSegments) -> np.ndarray:
    """Return the active frames, extended by hysteresis. The added frames degrade clustering."""
    mask, is_active = detection.probabilities >= _WEAK_SPEECH_PROBABILITY, detection.is_active
    for start, end in find_runs(mask):
        mask[start:end] = end - start >= _MIN_WINDOW_FRAMES and is_active[start:end].any()
    return mask


def _cut_windows(is_speech: np.ndarray) -> list[tuple[int, int]]:
    """Cut each run of speech frames evenly, into windows that do not overlap."""
    windows: list[tuple[int, int]] = []
    for start, end in find_runs(is_speech):
        if end - start >= _MIN_WINDOW_FRAMES:
            window_count = max(round((end - start) * FRAME_SECONDS / WINDOW_SECONDS), 1)
            edges = np.linspace(start, end, window_count + 1).round().astype(int)
            windows += pairwise(edges.tolist())
    return windows
