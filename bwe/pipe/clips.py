"""Wideband training speech, decoded once to a memory-mapped temporary file."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bwe.audio import WIDEBAND_RATE, Audio, Transform
from bwe.audio.bandwidth import is_narrowband
from bwe.augment import Resample
from bwe.errors import BweError, add_error_context
from bwe.jobs.threads import map_in_threads
from bwe.pipe.entry import run_pipes
from bwe.pipe.sources import ClipSource, list_sources
from bwe.util.progress import Progress, ignore_progress, track_progress
from bwe.util.sampling import subsample_evenly


def decode_clips(
    sources: Sequence[ClipSource],
    progress: Progress = ignore_progress,
    crop: Transform = lambda audio: audio,
) -> list[np.ndarray]:
    """Return each clip after `crop`, as int16 samples at 16 kHz. A clip may be empty."""

    def prepare_clip(clip: tuple[str, Audio]) -> tuple[Audio, bool]:
        return crop(clip[1]), is_narrowband(clip[1])

    pipes = (
        (source.key, source.pipe.append_steps(Resample(WIDEBAND_RATE)))
        for source in track_progress(sources, progress)
    )
    lengths, narrowband_count = [], 0
    with tempfile.TemporaryFile() as file:
        for audio, clip_is_narrowband in map_in_threads(prepare_clip, run_pipes(pipes)):
            file.writelines(block.tobytes() for block in audio.iterate_pcm16_blocks())
            lengths.append(len(audio.samples))
            narrowband_count += clip_is_narrowband
        file.flush()
        if narrowband_count > len(sources) / 2:
            raise BweError(
                f"{narrowband_count} of {len(sources)} clips contain nothing above 4 kHz, so there "
                "is no high band to train on; use wideband speech"
            )
        if not sum(lengths):
            raise BweError("contains no speech; use wideband speech")
        return np.split(np.asarray(np.memmap(file, np.int16, "r")), np.cumsum(lengths)[:-1])


def load_clips(
    path: Path,
    max_count: int | None = None,
    progress: Progress = ignore_progress,
    audio_channel: int = 0,
) -> list[np.ndarray]:
    """Decode up to `max_count` evenly spaced clips of a data dir or an audio directory."""
    sources = list_sources(path, audio_channel)
    with add_error_context(path):
        return decode_clips(subsample_evenly(sources, max_count or len(sources)), progress)


def convert_clips_to_audio(clips: Sequence[np.ndarray]) -> list[Audio]:
    return [Audio.from_array(clip, WIDEBAND_RATE) for clip in clips]
