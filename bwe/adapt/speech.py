"""The speech that a student is trained on, and its held-out part."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bwe.audio import WIDEBAND_RATE, Audio
from bwe.augment.sampling import sample_chunk, scale_to_level
from bwe.errors import BweError, add_error_context
from bwe.features.speech import detect_speech
from bwe.pipe.clips import decode_clips
from bwe.pipe.entry import run_pipes
from bwe.pipe.sources import ClipSource, list_sources
from bwe.util.progress import Progress, track_progress
from bwe.util.sampling import subsample_evenly

_CLIPS_PER_MINUTE, _MIN_CLIPS = 150, 300
_MAX_SECONDS = 8 * 3600
_SEGMENT_SECONDS = 10
_HELD_OUT_FRACTION, _MAX_HELD_OUT, _MAX_PER_SPEAKER = 0.15, 96, 3
_MIN_SEGMENTS = 12
_MAX_REPORTED_ERRORS = 5


@dataclass(frozen=True)
class TrainingSpeech:
    """int16 segments at 16 kHz. `speakers` has each one's speaker index, or else its file index."""

    segments: list[np.ndarray]
    speakers: np.ndarray

    def select(self, rows: list[int]) -> TrainingSpeech:
        return TrainingSpeech([self.segments[row] for row in rows], self.speakers[rows])

    def sample_chunk(self, row: int, rng: np.random.Generator, length: int) -> Audio:
        """Return `length` samples of a segment at a random level and, half of the time, speed."""
        speed = round(rng.uniform(0.88, 1.15), 2) if rng.random() < 0.5 else 1
        chunk = sample_chunk(self.segments[row], length, rng, speed)
        return scale_to_level(chunk, rng.uniform(-32, -18)).quantise()


def select_excerpts(audio: Audio, seconds: int) -> Audio:
    """Return about `seconds` of a longer recording, in evenly spaced segments."""
    if audio.duration_seconds <= seconds:
        return audio
    length = _SEGMENT_SECONDS * audio.rate
    starts = subsample_evenly(range(0, len(audio.samples), length), seconds // _SEGMENT_SECONDS)
    return Audio(np.concatenate([audio.samples[s : s + length] for s in starts]), audio.rate)


def iterate_readable_clips(
    path: Path,
    sources: Sequence[ClipSource],
    *,
    skip_bad_clips: bool,
    note: Callable[[str], None],
    progress: Progress,
) -> Iterator[tuple[ClipSource, Audio]]:
    """Yield the decodable `sources` of `path`. Then raise for the rest, or list them in a note."""
    errors = []
    for source in track_progress(sources, progress):
        try:
            ((_, audio),) = run_pipes([(source.key, source.pipe)])
        except BweError as error:
            errors.append(f"\n  {error}")
        else:
            yield source, audio
    summary = f"{path}: {len(errors)} of {len(sources)} clips cannot be read"
    if errors and (not skip_bad_clips or len(errors) == len(sources)):
        hint = "" if skip_bad_clips else ", or skip them with --skip-bad-clips"
        raise BweError(f"{summary}; repair them{hint}{''.join(errors[:_MAX_REPORTED_ERRORS])}")
    if errors:
        note(f"{summary}, and are skipped{''.join(errors)}")


def load_speech(
    source: Path,
    minutes: float,
    *,
    all_frames: bool,
    audio_channel: int,
    skip_bad_clips: bool,
    note: Callable[[str], None],
    progress: Progress,
) -> TrainingSpeech:
    """Read at most as much speech from `source` as `minutes` of training can use."""
    max_clip_count = max(round(_CLIPS_PER_MINUTE * minutes), _MIN_CLIPS)
    all_sources = list_sources(source, audio_channel)
    sources = subsample_evenly(all_sources, max_clip_count)
    seconds = max(_MAX_SECONDS // len(sources), _SEGMENT_SECONDS)
    skipped_seconds: list[float] = []

    def select_speech(audio: Audio) -> Audio:
        part = select_excerpts(audio, seconds)
        skipped_seconds.append(audio.duration_seconds - part.duration_seconds)
        return part if all_frames else detect_speech(part).concatenate()

    def decode_speech(clip_sources: Sequence[ClipSource]) -> list[np.ndarray]:
        with add_error_context(source):
            return decode_clips(clip_sources, progress, select_speech)

    try:
        clips = decode_speech(sources)
    except BweError:  # Finding all bad clips takes another pass, which valid input does not need.
        readable_clips = iterate_readable_clips(
            source, sources, skip_bad_clips=skip_bad_clips, note=note, progress=progress
        )
        readable_sources = [clip_source for clip_source, _ in readable_clips]
        if len(readable_sources) == len(sources):
            raise
        sources, clips = readable_sources, decode_speech(readable_sources)
    if max_clip_count < len(all_sources) or any(skipped_seconds):
        note(
            f"{source}: holds more speech than {minutes:g} minutes can train on; using "
            f"{len(sources)} of {len(all_sources)} clips, and up to {seconds} s spread over each"
        )
    segments, speakers, short_keys = list[np.ndarray](), list[str](), list[str]()
    for origin, clip in zip(sources, clips, strict=True):
        if len(clip) < WIDEBAND_RATE:
            short_keys.append(origin.key)
            continue
        parts = np.array_split(clip, -(-len(clip) // (_SEGMENT_SECONDS * WIDEBAND_RATE)))
        segments += parts
        speakers += [origin.speaker or origin.key] * len(parts)
    if short_keys:
        note(
            f"{source}: {len(short_keys)} clip(s) have under 1 s of speech and are skipped: "
            f"{short_keys[0]}…"
        )
    if len(set(speakers)) < 4:  # One directory may hold many speakers, so label each segment.
        speakers = [str(index) for index in range(len(segments))]
    if len(segments) < _MIN_SEGMENTS:
        raise BweError(
            f"{source}: holds too little speech; give at least {_MIN_SEGMENTS} clips or two "
            "minutes, and for a real gain an hour or more from many speakers"
        )
    return TrainingSpeech(segments, np.unique(speakers, return_inverse=True)[1])


def split_held_out(speech: TrainingSpeech) -> tuple[TrainingSpeech, TrainingSpeech]:
    """Return the training part, and a few segments each of some held-out speakers."""
    groups: dict[int, list[int]] = {}
    for row, speaker in enumerate(speech.speakers.tolist()):
        groups.setdefault(speaker, []).append(row)
    speakers = random.Random(0).sample(list(groups), len(groups))
    held_out_rows: list[int] = []
    for _ in range(max(round(_HELD_OUT_FRACTION * len(speakers)), 2)):
        if len(held_out_rows) < _MAX_HELD_OUT:
            rows = sorted(groups[speakers.pop()], key=lambda row: -len(speech.segments[row]))
            held_out_rows += rows[:_MAX_PER_SPEAKER]
    training_rows = [row for speaker in speakers for row in groups[speaker]]
    return speech.select(training_rows), speech.select(held_out_rows)
