"""From the audio channels of a recording to its parties."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, product
from typing import NamedTuple

import numpy as np

from bwe.audio import Audio
from bwe.audio.audio_channels import mix_audio_channels
from bwe.audio.segments import Segments
from bwe.backend.scorer import Scorer
from bwe.diarisation.clustering import MAX_SPEAKERS, Clusterer
from bwe.diarisation.resegmentation import resegment_frames
from bwe.diarisation.windows import ChannelSpeech, find_channel_speech, normalise_audio
from bwe.embed.extractor import Extractor
from bwe.embed.pipeline import EmbeddingInput, SpeechSelection, embed_clips, extract_embeddings
from bwe.errors import BweError
from bwe.features.speech import FRAME_SECONDS

VERSION = 1
"""Increment this when the parties of a recording change, to invalidate cached results."""
MIN_SPEECH_SECONDS = 1
"""A party with less speech is neither enrolled nor scored."""
_MAX_TURN_PAUSE_FRAMES = 15
_MIN_MARGIN = 0.3  # In units of the mean margin between a window's two best clusters.
_ONSET_FRAMES = 6  # The detector finds the start of a turn late.


class Turn(NamedTuple):
    """Seconds from the start of the recording."""

    start: float
    end: float


@dataclass(frozen=True, eq=False)
class Party:
    """One speaker of a recording.

    >>> model.diarise("call.wav")[0]
    Party(audio_channel=1, turns=(Turn(start=4.8, end=5.184), ...), speech_seconds=7.744, ...)
    """

    audio_channel: int
    """Counted from 1. It is 0 if the audio channels were mixed."""
    turns: tuple[Turn, ...]
    speech_seconds: float
    is_narrowband: bool
    embedding: np.ndarray = field(repr=False)
    window_noise: float = field(repr=False)
    """The cosine distance between two of its windows, or 0 if it has only one."""
    spans: np.ndarray = field(repr=False)
    """The [start, end) sample spans of `embedding`, at the extractor's rate, shaped (spans, 2)."""


def select_usable_parties(parties: Iterable[Party]) -> list[Party]:
    """Return the parties that have enough speech to be enrolled or scored."""
    return [party for party in parties if party.speech_seconds >= MIN_SPEECH_SECONDS]


@dataclass(frozen=True)
class Diariser:
    """Clusters the embeddings of `extractor`. If `scorer` has a PLDA, its LDA is applied first."""

    extractor: Extractor
    scorer: Scorer

    def find_parties(
        self,
        audio_channels: Sequence[Audio],
        num_speakers: int = 0,
        audio_channel: int = 0,
        *,
        expects_two: bool = False,
    ) -> list[Party]:
        """Return the parties in order of their first turn. A recording with no speech has none.

        With `num_speakers` 0, their number is estimated. `audio_channel` restricts them to one
        audio channel, counted from 1; it is ignored for mono audio.
        """
        if not 0 <= num_speakers <= MAX_SPEAKERS:
            raise BweError(f"--num-speakers is {num_speakers}; give 1 to {MAX_SPEAKERS}")
        if audio_channel < 0 or 1 < len(audio_channels) < audio_channel:
            raise BweError(
                f"has {len(audio_channels)} channels, and --audio-channel is {audio_channel}"
            )
        speech = list(find_channel_speech(self.extractor, audio_channels, audio_channel))
        if 0 < num_speakers < len(speech):
            mixed_parties = self.find_parties([mix_audio_channels(audio_channels)], num_speakers)
            return [replace(party, audio_channel=0) for party in mixed_parties]
        embedded_speech = list(filter(None, map(self._embed_windows, speech)))
        clusterers = [clusterer for _, clusterer in embedded_speech]
        if num_speakers and embedded_speech:
            labels = _partition_channels(clusterers, num_speakers)
        else:
            labels = [c.estimate_partition(expects_two=expects_two).labels for c in clusterers]
        parties = (
            self._build_parties(*a, row) for a, row in zip(embedded_speech, labels, strict=True)
        )
        return sorted(chain.from_iterable(parties), key=lambda party: party.turns[0])

    def find_multiple_parties(self, audio: Audio) -> tuple[list[Party], float]:
        """Return the parties of mono `audio`, and their `Partition.separation`.

        If there is only one, none is returned, which saves its embedding.
        """
        speech = next(find_channel_speech(self.extractor, [audio], 0), None)
        if not (embedded := speech and self._embed_windows(speech)):
            return [], 0
        labels, separation = embedded[1].estimate_partition()
        parties = self._build_parties(*embedded, labels) if labels.any() else ()
        return sorted(parties, key=lambda party: party.turns[0]), separation

    def find_call_parties(
        self, audio_channels: Sequence[Audio], audio_channel: int = 0
    ) -> list[Party]:
        """Return the parties of a call that have enough speech to be scored.

        An uncertain second speaker in mono audio is kept: merging two speakers degrades scores far
        more than splitting one.
        """
        is_mono = len(audio_channels) == 1
        parties = self.find_parties(audio_channels, 0, audio_channel, expects_two=is_mono)
        return select_usable_parties(parties)

    def extract_party_embedding(
        self, audio_channels: Sequence[Audio], audio_channel: int, spans: np.ndarray
    ) -> np.ndarray:
        """Embed a party that another extractor of the same sampling rate found."""
        audio = (
            audio_channels[audio_channel - 1]
            if audio_channel
            else mix_audio_channels(audio_channels)
        )
        speech = Segments(normalise_audio(audio, self.extractor.rate), spans).concatenate()
        return extract_embeddings(self.extractor, [speech], SpeechSelection.PRESELECTED)[0]

    def whiten_embeddings(self, embeddings: np.ndarray) -> np.ndarray:
        """Clustering needs isotropic noise, which x-vectors and i-vectors have only after LDA."""
        scorer = self.scorer
        return scorer.apply_transforms(embeddings, scorer.mean) if scorer.plda else embeddings

    def _embed_segments(self, segments: Iterable[tuple[int, Segments]]) -> dict[int, np.ndarray]:
        """Segments with too little speech for the extractor are skipped."""
        results = embed_clips(
            (EmbeddingInput(key, self.extractor, speech.concatenate()) for key, speech in segments),
            SpeechSelection.PRESELECTED,
            get_name=lambda _: "its speech",
            is_optional=lambda _: True,
        )
        return {key: result.embedding for key, result in results}

    def _embed_windows(
        self, channel_speech: ChannelSpeech
    ) -> tuple[ChannelSpeech, Clusterer] | None:
        window_segments = map(channel_speech.select, channel_speech.windows[:, None])
        embeddings = self._embed_segments(enumerate(window_segments))
        if not embeddings:
            return None
        windows = channel_speech.windows[list(embeddings)]
        seconds = np.diff(windows)[:, 0] * FRAME_SECONDS
        clusterer = Clusterer(self.whiten_embeddings(np.array(list(embeddings.values()))), seconds)
        return channel_speech._replace(windows=windows), clusterer

    def _build_parties(
        self, channel_speech: ChannelSpeech, clusterer: Clusterer, labels: np.ndarray
    ) -> Iterator[Party]:
        """Embed each cluster as one clip. A single party gets all speech of the audio channel."""
        audio, frames = channel_speech.speech.audio, channel_speech.turn_frames
        gaps = channel_speech.windows.ravel()[1:-1].reshape(-1, 2)
        window_indices = np.searchsorted(gaps.mean(axis=1), frames, "right")  # The nearest windows.
        frame_labels, speech = labels[window_indices], {0: channel_speech.speech}
        if labels.any():
            labels = clusterer.reassign_windows(labels)
            scores = clusterer.score_windows(labels)[window_indices]
            frame_labels = resegment_frames(audio, frames, labels[window_indices], scores)
            runs = _merge_frames(frames, _drop_ambiguous_frames(frame_labels, scores), np.inf)
            speech = {
                label: channel_speech.select(spans) for label, spans in runs.items() if label >= 0
            }
        turns = _merge_frames(frames, frame_labels, _MAX_TURN_PAUSE_FRAMES, _ONSET_FRAMES)
        for label, embedding in self._embed_segments(speech.items()).items():
            times = (turns[label] * FRAME_SECONDS).clip(max=audio.duration_seconds).round(3)
            yield Party(
                channel_speech.audio_channel,
                tuple(Turn(*turn) for turn in times.tolist()),
                round(speech[label].duration_seconds, 3),
                channel_speech.is_narrowband,
                embedding,
                clusterer.estimate_cluster_noise(labels == label),
                speech[label].spans,
            )


def _drop_ambiguous_frames(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return `labels`, with -1 for each frame whose window also fits another cluster.

    Such a window often contains both speakers. A mostly ambiguous cluster keeps all its frames.
    """
    is_ambiguous = (scores.argmax(axis=1) != labels) | (np.sort(scores)[:, -2] > -_MIN_MARGIN)
    ambiguous_fractions = np.bincount(labels, is_ambiguous) / np.bincount(labels)
    return np.where(is_ambiguous & (ambiguous_fractions[labels] < 0.5), -1, labels)


def _partition_channels(clusterers: list[Clusterer], num_speakers: int) -> list[np.ndarray]:
    """Return each audio channel's labels, allocating `num_speakers` for the best separation."""
    max_count = num_speakers - len(clusterers) + 1
    options = (enumerate(islice(c.generate_partitions(), max_count), 1) for c in clusterers)
    candidates = [
        [partition for _, partition in choice]
        for choice in product(*options)
        if sum(count for count, _ in choice) == num_speakers
    ]
    if not candidates:
        raise BweError(f"has too little speech for --num-speakers {num_speakers}; lower it")
    best = max(candidates, key=lambda choice: min(partition.separation for partition in choice))
    return [partition.labels for partition in best]


def _merge_frames(
    frames: np.ndarray, labels: np.ndarray, max_pause_frames: float, onset_frames: int = 0
) -> dict[int, np.ndarray]:
    """Return each label's runs of consecutive `frames`, as [start - onset_frames, end)."""
    is_break = (np.diff(labels) != 0) | (np.diff(frames) > max_pause_frames + 1)
    is_first, ends = np.append(True, is_break), frames[np.append(is_break, True)] + 1
    starts = np.maximum(frames[is_first] - onset_frames, np.append(0, ends[:-1]))
    runs = np.column_stack([starts, ends])
    return {label: runs[labels[is_first] == label] for label in np.unique(labels).tolist()}
