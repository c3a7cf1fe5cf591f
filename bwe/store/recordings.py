"""Listing the input recordings of the store's commands."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from bwe.audio.io import require_audio_names
from bwe.errors import BweError
from bwe.models.speaker_model import AudioLike, get_path

type AudioSources = AudioLike | Iterable[AudioLike]
"""One recording or several. A directory expands to the audio files below it."""


def list_recordings(sources: AudioSources) -> list[AudioLike]:
    """Return each recording of `sources`. Paths keep the prefix that was passed."""
    is_samples = isinstance(sources, tuple) and any(
        np.issubdtype(type(item), np.number) for item in sources
    )
    is_single_recording = is_samples or isinstance(sources, str | os.PathLike | np.ndarray)
    items: Any = [sources] if is_single_recording else sources
    recordings: list[AudioLike] = []
    for source in items:
        if (path := get_path(source)) and Path(path).is_dir():
            recordings += [f"{path.rstrip('/')}/{name}" for name in require_audio_names(Path(path))]
        else:
            recordings.append(source)
    return recordings


def list_speaker_directories(directories: Iterable[str]) -> dict[str, list[AudioLike]]:
    """Return the audio files below each `<directory>/<speaker>/`, by speaker."""
    files: dict[str, list[AudioLike]] = {}
    hint = "put each speaker's files below <speaker>/, or name the speaker with --speaker"
    for directory in map(Path, directories):
        if directory.is_file():
            raise BweError(f"{directory}: is a file; {hint}")
        for name in require_audio_names(directory):
            if "/" not in name:
                raise BweError(f"{directory / name}: is in no speaker's directory; {hint}")
            files.setdefault(name.partition("/")[0], []).append(str(directory / name))
    return files
