"""A calibration, validation, adaptation or cohort set, embedded in the variants that cases need."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from bwe.audio import Audio, Transform
from bwe.audio.blocks import split_blocks
from bwe.backend.scorer import compute_cosines
from bwe.embed.extractor import NoSpeechError
from bwe.errors import BweError, add_error_context
from bwe.features import speech as detector
from bwe.forensic.acoustics import ACOUSTIC_FEATURES, compute_acoustic_features
from bwe.forensic.analysis import EmbeddedSpeech
from bwe.forensic.cache import CacheEntry, EmbeddingCache
from bwe.forensic.condition import SIMULATION_VERSION, RecordingCondition
from bwe.forensic.embedder import Embedder
from bwe.forensic.embeddings import EmbeddedClips
from bwe.forensic.shared_audio import DUPLICATE_FRACTION, FrameHashes, find_shared_audio
from bwe.forensic.sources import get_session, probe_source_codec
from bwe.forensic.speech import MIN_SCORE_SECONDS, find_speech
from bwe.forensic.variants import ConditionNotCovered, SetVariant
from bwe.jobs.threads import map_in_threads
from bwe.pipe.entry import run_pipes
from bwe.pipe.sources import ClipSource
from bwe.pipe.transforms import get_pipe_versions
from bwe.util.files import compute_digest
from bwe.util.progress import Progress, ignore_progress, track_progress
from bwe.util.sampling import subsample_evenly

VERSION = 4
"""Raise this when a set's clips give other embeddings or acoustic features."""
SURVEY_KEY = "survey"
_MAX_CLIP_SECONDS = 300
_MAX_AVERAGED_COUNT = 8
_SAME_DURATION_RATIO = 1.5
_DUPLICATE_CANDIDATES = 3
_PROBED_CLIPS, _PROBED_SECONDS, _MIN_PROBED_SPEAKERS = 20, 5, 6
_LONG_CLIP_SECONDS = 10


class _ClipMeasurement(NamedTuple):
    """`condition` is None if the clip has no speech. `seconds` is its net speech."""

    condition: RecordingCondition | None
    seconds: float
    is_synthetic: bool


def format_cache_key(variant: SetVariant) -> str:
    return repr((variant.condition, variant.seconds))


class ClipSet:
    """`name` is the set's option, such as `calibration`, and `origin` describes its location.

    With no `sources`, the audio is missing, and only the entries of `cache` are available.
    """

    def __init__(
        self,
        name: str,
        origin: str,
        embedder: Embedder,
        sources: list[ClipSource],
        progress: Progress = ignore_progress,
    ) -> None:
        self.name, self.origin, self.embedder, self.sources = name, origin, embedder, sources
        self._progress = progress
        # A Python callable has no file, so no fingerprint could tell it from another.
        is_persistent = bool(sources and embedder.extractor.list_files())
        self.cache = EmbeddingCache(cache(self._compute_fingerprint) if is_persistent else None)
        self._measurements: dict[int, _ClipMeasurement] = {}
        self._get_hashes = cache(self._compute_hashes)

    def select_variant(self, condition: RecordingCondition, seconds: float) -> SetVariant:
        """Return the variant that matches a recording's `condition` and net speech."""
        if not self.sources and condition.is_nearly_clean:
            condition = condition.find_nearest_clean()
        median = self.median_seconds
        if seconds < median / _SAME_DURATION_RATIO:
            halving_count = math.ceil(math.log2(median / (1.2 * seconds)))
            return SetVariant(condition, round(median / 2**halving_count, 2))
        clips = self.survey.rows
        clips_per_session = int(np.median([len(rows) for rows in clips.session_rows]))
        max_count = 1 if clips.has_one_session else min(clips_per_session, _MAX_AVERAGED_COUNT)
        return SetVariant(condition, averaged_count=min(self.count_segments(seconds), max_count))

    @property
    def has_calls(self) -> bool:
        """Whether most clips are narrowband, and can be embedded as they were recorded."""
        return bool(self.sources) and sum(self.survey.metadata["channels"].values()) >= 0.5

    def has_channel(self, condition: RecordingCondition) -> bool:
        """Return whether the set has calls, some with the band and codecs of `condition`."""
        return self.has_calls and condition.channel_label in self.survey.metadata["channels"]

    def count_segments(self, seconds: float) -> int:
        """Return how many clips of the median duration `seconds` of speech amount to."""
        return max(round(seconds / self.median_seconds), 1)

    @cached_property
    def median_seconds(self) -> float:
        return float(np.median(self.survey.rows.seconds))

    @property
    def is_synthetic(self) -> bool:
        return self.survey.metadata["synthetic"]

    @property
    def speechless_keys(self) -> list[str]:
        """The clips that are excluded because they have no speech."""
        return self.survey.metadata["speechless"]

    @cached_property
    def speakers(self) -> set[str]:
        return {source.speaker for source in self.sources} or self.survey.rows.speaker_names

    def describe(self) -> str:
        return self.survey.rows.describe()

    @property
    def survey(self) -> CacheEntry:
        """A row for each clip that has speech, with its band and duration but no embedding."""
        return self._get_entry(SURVEY_KEY, self._compute_survey)

    def get_embeddings(self, variant: SetVariant) -> EmbeddedClips:
        """Return the clips in `variant`, except those of a narrower band."""
        indices = range(len(self.sources))
        entry = self._get_entry(format_cache_key(variant), lambda: self._embed(variant, indices))
        return entry.rows.average_clips(variant.averaged_count)

    @property
    def can_be_probed(self) -> bool:
        return bool(self.sources) and len(self.speakers) >= _MIN_PROBED_SPEAKERS

    def get_probed_embeddings(
        self, condition: RecordingCondition, name: str, probe: Transform
    ) -> EmbeddedClips:
        """Return a few clips of many speakers, distorted by `probe` and then to `condition`."""
        indices = subsample_evenly(range(len(self.sources)), _PROBED_CLIPS)
        key = repr((condition, name))
        return self._get_entry(key, lambda: self._embed(SetVariant(condition), indices, probe)).rows

    def find_duplicate(self, speech: EmbeddedSpeech, hashes: FrameHashes) -> str:
        """Return the name of the clip that is the same recording as `speech`, or ""."""
        try:
            rows = self.get_embeddings(speech.variant._replace(averaged_count=1))
        except ConditionNotCovered:
            return ""
        if not rows:
            return ""
        centre, indices = rows.embeddings.mean(axis=0), np.arange(len(rows))
        mean = speech.embeddings.mean(axis=0, keepdims=True)
        cosines = compute_cosines(mean - centre, rows.embeddings - centre, 0 * indices, indices)
        if not self.sources:  # Only identical samples give an identical embedding.
            return f"a clip of {rows.speakers[cosines.argmax()]}" if cosines.max() > 0.999 else ""
        candidates = np.argsort(-cosines)[:_DUPLICATE_CANDIDATES]
        for index in rows.clip_indices[candidates[cosines[candidates] > 0.5]].tolist():
            shared = find_shared_audio(hashes, self._get_hashes(index))
            if max(side.fraction for side in shared) >= DUPLICATE_FRACTION:
                return self.sources[index].key
        return ""

    def _compute_hashes(self, index: int) -> FrameHashes:
        ((_, audio),) = self._load_clips([index])
        return FrameHashes.from_speech(find_speech(audio).segments)

    def _get_entry(self, key: str, compute: Callable[[], CacheEntry]) -> CacheEntry:
        if not self.sources and key not in self.cache.entries:
            raise ConditionNotCovered(
                f"the audio of the {self.name} set ({self.origin}) is missing, and only the "
                f"embeddings of its clean, uncut clips are stored; pass a set with --{self.name}"
            )
        return self.cache.get(key, compute)

    def _compute_fingerprint(self) -> str:
        """Hash the samples, since a file's name and date can outlive a change of its content."""
        content = hashlib.sha256()
        for index, audio in self._load_clips(range(len(self.sources))):
            source = self.sources[index]
            content.update(ascii([source.key, source.speaker, source.session, audio.rate]).encode())
            for block in split_blocks(audio.samples):
                content.update(np.ascontiguousarray(block).data)
        versions = [
            VERSION,
            SIMULATION_VERSION,
            detector.get_detector_identity(),
            get_pipe_versions(),
        ]
        return compute_digest([content.hexdigest(), versions, self.embedder.fingerprint])

    def _load_clips(
        self, indices: Sequence[int], progress: Progress = ignore_progress
    ) -> Iterator[tuple[int, Audio]]:
        sources = (self.sources[index] for index in track_progress(indices, progress))
        with add_error_context(self.origin):
            clips = run_pipes((source.key, source.pipe) for source in sources)
            for index, (_, audio) in zip(indices, clips, strict=True):
                yield index, Audio(audio.samples[: _MAX_CLIP_SECONDS * audio.rate], audio.rate)

    def _measure_clip(self, index: int, audio: Audio) -> _ClipMeasurement:
        if index not in self._measurements:
            segments, is_synthetic = find_speech(audio)
            speech, condition = segments.concatenate(), None
            if speech.duration_seconds >= MIN_SCORE_SECONDS:
                codec = probe_source_codec(self.sources[index])
                condition = RecordingCondition.measure(speech, codec)
            self._measurements[index] = _ClipMeasurement(
                condition, speech.duration_seconds, is_synthetic
            )
        return self._measurements[index]

    def _compute_survey(self) -> CacheEntry:
        pending = [index for index in range(len(self.sources)) if index not in self._measurements]
        clips = self._load_clips(pending, self._progress)
        list(map_in_threads(lambda clip: self._measure_clip(*clip), clips))
        measurements = sorted(self._measurements.items())
        rows = [(i, m.condition.band, m.seconds, (), ()) for i, m in measurements if m.condition]
        if not rows:
            raise BweError(f"{self.origin}: contains no speech; pass recordings of speakers")
        conditions = (m.condition for _, m in measurements if m.condition)
        labels = Counter(c.channel_label for c in conditions if c.is_narrowband)
        metadata = {
            "channels": {label: count / len(rows) for label, count in labels.items()},
            "synthetic": 2 * sum(m.is_synthetic for _, m in measurements) > len(rows),
            "speechless": [self.sources[i].key for i, m in measurements if not m.condition],
        }
        return CacheEntry(self._build_rows(rows, 0, 0), metadata)

    def _embed(
        self, variant: SetVariant, indices: Sequence[int], probe: Transform | None = None
    ) -> CacheEntry:
        target, has_features = variant.condition, self.name in ("calibration", "adaptation")

        def embed_clip(clip: tuple[int, Audio]) -> tuple[Any, ...] | None:
            index, audio = clip
            source = self._measure_clip(index, audio)
            if not source.condition or not source.condition.can_simulate(target):
                return None
            channel = target.build_channel(source.condition, index)
            if audio.duration_seconds > _LONG_CLIP_SECONDS and (probe or channel.stages):
                # Long pauses would cost time, and lower the level that noise is relative to.
                samples, rate = find_speech(audio, source.is_synthetic).segments.concatenate()
                audio = Audio(samples[: _PROBED_SECONDS * rate if probe else None], rate)
            try:
                audio = channel(probe(audio) if probe else audio)
            except BweError as error:
                hint = f"or pass a {self.name} set in that codec"
                raise ConditionNotCovered(f"{error}, {hint}") from None
            speech = find_speech(audio, source.is_synthetic).segments.concatenate()
            length = round(variant.seconds * speech.rate) or None
            speech = Audio(speech.samples[:length], speech.rate)
            if speech.duration_seconds < MIN_SCORE_SECONDS:
                return None
            speech = target.limit_band(speech)
            features = compute_acoustic_features(speech) if has_features else ()
            with suppress(NoSpeechError):
                return index, target.band, speech.duration_seconds, self.embedder(speech), features
            return None

        rows = filter(None, map_in_threads(embed_clip, self._load_clips(indices, self._progress)))
        dim, feature_count = self.embedder.extractor.dim, len(ACOUSTIC_FEATURES) * has_features
        return CacheEntry(self._build_rows(list(rows), dim, feature_count), {})

    def _build_rows(self, rows: list[Any], dim: int, feature_count: int) -> EmbeddedClips:
        indices, bands, seconds, embeddings, features = (
            zip(*rows, strict=True) if rows else [()] * 5
        )
        return EmbeddedClips(
            np.array(bands, str),
            np.array([self.sources[index].speaker for index in indices], str),
            np.array([get_session(self.sources[index]) for index in indices], str),
            np.array(indices, int),
            np.array(seconds, float),
            np.array(embeddings, np.float32).reshape(len(rows), dim),
            np.array(features, np.float32).reshape(len(rows), feature_count),
        )
