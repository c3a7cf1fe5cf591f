"""`SpeakerModel`, the Python API that computes embeddings, scores and parties from audio."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from bwe.audio import Audio, read_audio_channels
from bwe.audio.audio_channels import select_audio_channel, split_audio_channels
from bwe.audio.level import normalise_level
from bwe.audio.validation import validate_rate_and_duration
from bwe.backend.scorer import Scorer
from bwe.diarisation.parties import Diariser, Party
from bwe.embed.formats import hub
from bwe.errors import BweError, format_error
from bwe.models.load import SystemLike, load_extractor, load_scorer
from bwe.models.locate import find_backend_directory, list_backend_files
from bwe.models.space import get_space
from bwe.util.files import compute_digest, compute_file_digest

type AudioLike = str | os.PathLike[str] | Audio | tuple[np.ndarray, int]
"""A path, or (samples, sample_rate). Samples are shaped (frames,) or (frames, channels)."""
_MAX_AUDIO_CHANNELS = 64


class AudioError(BweError):
    """One recording is unusable. Callers may continue with other recordings."""


def get_path(audio: AudioLike) -> str | None:
    """Return the path of `audio` as passed, or None for in-memory samples."""
    return os.fspath(audio) if isinstance(audio, str | os.PathLike) else None


def load_audio_channels(audio: AudioLike) -> list[Audio]:
    """Return the audio channels of `audio`. Identical ones count as one."""
    if isinstance(audio, str | os.PathLike):
        try:
            return read_audio_channels(os.fspath(audio))
        except (BweError, OSError) as error:
            raise AudioError(format_error(error)) from error
    if not (
        isinstance(audio, tuple) and len(audio) == 2 and isinstance(audio[1], int | np.integer)
    ):
        raise BweError(f"audio is a {type(audio).__name__}; pass a path or (samples, sample_rate)")
    samples, rate = np.asarray(audio[0]), int(audio[1])
    if samples.ndim not in (1, 2) or samples[:1].size > _MAX_AUDIO_CHANNELS:
        raise BweError(f"samples has shape {samples.shape}; pass (frames,) or (frames, channels)")
    validate_rate_and_duration(len(samples), rate, "the audio")
    float_samples = Audio.from_array(samples.ravel(), rate).samples
    return split_audio_channels(float_samples.reshape(len(samples), -1), rate)


@contextmanager
def add_path_to_errors(audio: AudioLike) -> Iterator[None]:
    """Re-raise a `BweError` from the block as an `AudioError` prefixed with the path of `audio`."""
    try:
        yield
    except BweError as error:
        raise AudioError(f"{get_path(audio) or 'the audio'}: {error}") from error


class SpeakerModel:
    """An extractor with its scorer. `load_model` returns one.

    Threads can share it. Each worker of a process pool loads the same files once.

    >>> model = bwe.load_model("campplus.onnx")
    >>> model.extract_embedding("a.wav").shape
    (192,)
    """

    def __init__(self, system: SystemLike) -> None:
        self.extractor = load_extractor(system)
        self.location = None
        """The absolute path or Hub name, valid for `--system`; None for a Python callable."""
        if isinstance(system, str | Path):
            self.location = str(system if hub.is_on_hub(system) else Path(system).absolute())
        self._system = self.location or system

    def __reduce__(self) -> tuple[Callable[..., SpeakerModel], tuple[SystemLike, str]]:
        return _load_model_once, (self._system, self.scoring_identity)

    @cached_property
    def scorer(self) -> Scorer:
        dim = self.extractor.dim
        return load_scorer(self.location, dim) if self.location else Scorer.create_cosine(dim)

    @cached_property
    def diariser(self) -> Diariser:
        return Diariser(self.extractor, self.scorer)

    @cached_property
    def space(self) -> str:
        """The id of the embedding space, which a student shares with its teacher."""
        return get_space(self.extractor)

    @cached_property
    def scoring_identity(self) -> str:
        """A digest of the extractor and back end. A calibration is valid for one value of it."""
        directory = self.location and find_backend_directory(self.location)
        backend_paths = list_backend_files(directory) if directory else []
        return compute_digest([self.extractor.identity, *map(compute_file_digest, backend_paths)])

    def extract_embedding(self, audio: AudioLike, *, audio_channel: int = 0) -> np.ndarray:
        """Return the float32 embedding, shaped (dim,), of a recording of one speaker.

        >>> model.extract_embedding((samples, 8000)).shape
        (192,)
        """
        mono_audio = select_audio_channel(
            load_audio_channels(audio), get_path(audio) or "the audio", audio_channel
        )
        with add_path_to_errors(audio):
            return self.extractor(normalise_level(mono_audio))

    def compute_similarity(self, first: AudioLike, second: AudioLike) -> float:
        """Score two recordings of one speaker each, by the system's back end or else by cosine.

        >>> model.compute_similarity("a.wav", "b.wav")
        0.71
        """
        enrol, test = (self.extract_embedding(audio)[None] for audio in (first, second))
        return float(self.scorer(enrol, test, (np.array([0]), np.array([0])))[0])

    def diarise(
        self, audio: AudioLike, num_speakers: int | None = None, *, audio_channel: int = 0
    ) -> list[Party]:
        """Return the parties of a recording, in order of their first turn.

        The party count is estimated unless `num_speakers` is set. `audio_channel`, counted from 1,
        selects one audio channel. A recording with no speech has no parties.

        >>> agent, caller = model.diarise("call.wav")
        >>> caller.turns[0], caller.embedding.shape
        (Turn(start=6.752, end=13.504), (192,))
        """
        audio_channels = load_audio_channels(audio)
        with add_path_to_errors(audio):
            return self.diariser.find_parties(audio_channels, num_speakers or 0, audio_channel)


@lru_cache(maxsize=4)
def _load_model_once(system: SystemLike, scoring_identity: str) -> SpeakerModel:
    """Cache the model that a worker unpickles per task. `scoring_identity` is only a cache key."""
    return SpeakerModel(system)


def load_model(system: SystemLike) -> SpeakerModel:
    """Load any `--system` value, or a callable from 16 kHz samples to an embedding.

    >>> model = bwe.load_model("campplus.onnx")
    """
    return SpeakerModel(system)
