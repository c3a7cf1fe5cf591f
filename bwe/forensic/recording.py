"""A file of the case: its properties, and which of its speech is compared."""

import hashlib
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bwe.audio import decode_audio
from bwe.audio.audio_channels import select_audio_channel
from bwe.audio.blocks import MAX_MEMORY_BYTES
from bwe.audio.level import normalise_level
from bwe.audio.segments import Segments
from bwe.augment.codecs import Codec
from bwe.forensic.analysis import SpeechAnalysis
from bwe.forensic.codec import probe_codec
from bwe.forensic.shared_audio import FrameHashes
from bwe.forensic.speakers import Speaker, find_echo_spans
from bwe.forensic.speech import find_speech

COMPARED, ECHO, SHARED = "compared", "echo of another audio channel", "audio in both files"
"""Keys of `Recording.timeline`."""


@dataclass(frozen=True)
class Recording:
    """`file` is the path as typed. If it cannot be scored, `problem` is the reason."""

    file: str
    sha256: str
    rate: int
    seconds: float
    codec: Codec | None
    audio_channel: int
    """The one that was chosen, if the file has several."""
    timeline: dict[str, np.ndarray] = field(default_factory=dict)
    """Seconds shaped (spans, 2): what is `COMPARED`, what is excluded, and each speaker's turns."""
    speakers: dict[str, Speaker] = field(default_factory=dict)
    speaker: str = ""
    """The label of the compared speaker, if other speech is excluded."""
    speech: SpeechAnalysis | None = None
    problem: str = ""
    needs_speaker: bool = False
    """Whether `problem` is that the examiner must select one of several speakers."""
    duplicate_of: str = ""
    """The questioned file, if this is the same recording."""

    def sum_seconds(self, label: str) -> float:
        return float(np.diff(self.timeline.get(label, np.zeros((0, 2)))).sum())


class LoadedFile(NamedTuple):
    """A recording with its samples, before the analysis. `speech` excludes echo."""

    recording: Recording
    speech: Segments
    is_synthetic: bool
    hashes: FrameHashes


def load_file(file: str, audio_channel: int) -> LoadedFile:
    """Read a file and find its speech. The checksum is of the decoded bytes, even for a pipe."""
    with Path(file).open("rb") as source, tempfile.SpooledTemporaryFile(MAX_MEMORY_BYTES) as copy:
        shutil.copyfileobj(source, copy)
        copy.seek(0)
        checksum = hashlib.file_digest(copy, "sha256").hexdigest()
        copy.seek(0)
        channels = decode_audio(copy, file, is_piped=not source.seekable())
        copy.seek(0)
        codec = probe_codec(copy, file)
    audio = select_audio_channel(channels, file, audio_channel)
    speech, is_synthetic = find_speech(normalise_level(audio))
    timeline, audio_channel = {}, audio_channel if len(channels) > 1 else 0
    if audio_channel:
        echo = find_echo_spans(audio, speech, [other for other in channels if other is not audio])
        timeline[ECHO] = speech.select_seconds(echo).to_seconds()
        speech = speech.select_seconds(echo, invert=True)
    recording = Recording(
        file, checksum, audio.rate, audio.duration_seconds, codec, audio_channel, timeline
    )
    return LoadedFile(recording, speech, is_synthetic, FrameHashes.from_speech(speech))
