"""The audio-to-embedding pipeline: speech selection, front end and network."""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from bwe.audio import Audio
from bwe.embed.batching import embed_in_batches
from bwe.embed.extractor import (
    EmbeddingResult,
    Extractor,
    NoSpeechError,
    PreparedClip,
    WaveformExtractor,
)
from bwe.features.stationarity import is_stationary


class SpeechSelection(Enum):
    """Which samples of a clip are embedded. Kaldi's front end always applies its energy VAD too."""

    DETECT = auto()
    """The detected speech. A clip with none raises `NoSpeechError`."""
    DETECT_OR_ALL = auto()
    """As `DETECT`, but if a channel or noise masks the speech from the detector, a non-stationary
    clip is embedded in full, with `speech_seconds` 0."""
    PRESELECTED = auto()
    """All samples: the caller has already run the detector."""


class EmbeddingInput[K](NamedTuple):
    key: K
    extractor: Extractor
    audio: Audio


def prepare_audio(extractor: Extractor, audio: Audio, selection: SpeechSelection) -> PreparedClip:
    """Select the speech of `audio`, and run the front end on it."""
    if selection is SpeechSelection.PRESELECTED:
        audio = audio.resample(extractor.rate).quantise()
        if isinstance(extractor, WaveformExtractor):
            return extractor.prepare_speech(audio)
    try:
        return extractor.prepare(audio)
    except NoSpeechError:
        if selection is not SpeechSelection.DETECT_OR_ALL or is_stationary(audio):
            raise
        prepared = extractor.copy_without_vad().prepare(audio)
        return prepared._replace(extractor=extractor, speech_seconds=0)


def embed_clips[K](
    clips: Iterable[EmbeddingInput[K]],
    selection: SpeechSelection = SpeechSelection.DETECT,
    get_name: Callable[[K], str] = str,
    is_optional: Callable[[K], bool] = lambda key: False,
) -> Iterator[tuple[K, EmbeddingResult]]:
    """Embed `clips` in order, on several threads or in GPU batches.

    Errors are prefixed with `get_name(key)`. A clip without speech is skipped if
    `is_optional(key)`.
    """

    def prepare_clip(clip: EmbeddingInput[K]) -> PreparedClip | None:
        try:
            return prepare_audio(clip.extractor, clip.audio, selection)
        except NoSpeechError:
            if is_optional(clip.key):
                return None
            raise

    return embed_in_batches(prepare_clip, ((clip.key, clip) for clip in clips), get_name)


def extract_embeddings(
    extractor: Extractor,
    audios: Iterable[Audio],
    selection: SpeechSelection = SpeechSelection.DETECT,
) -> np.ndarray:
    """Return the embeddings of `audios`, shaped (clips, dim)."""
    clips = (EmbeddingInput(index, extractor, audio) for index, audio in enumerate(audios))
    return np.array([result.embedding for _, result in embed_clips(clips, selection)])
