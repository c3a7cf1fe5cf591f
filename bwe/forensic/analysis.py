"""One speaker's speech from a case file, measured and embedded."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bwe.audio import Audio
from bwe.forensic.acoustics import compute_acoustic_features
from bwe.forensic.condition import RecordingCondition
from bwe.forensic.embedder import Embedder
from bwe.forensic.variants import SetVariant
from bwe.util.sampling import subsample_evenly

_MAX_FEATURE_SEGMENTS = 20


@dataclass(frozen=True, eq=False)
class EmbeddedSpeech:
    """Speech in the band of `variant`. `embeddings` has a row for each segment of its duration."""

    variant: SetVariant
    embeddings: np.ndarray
    acoustic_features: np.ndarray

    @classmethod
    def from_audio(
        cls, speech: Audio, variant: SetVariant, segment_count: int, embedder: Embedder
    ) -> EmbeddedSpeech:
        samples, rate = variant.condition.limit_band(speech)
        segments = [Audio(part, rate) for part in np.array_split(samples, segment_count)]
        embeddings = np.array([embedder(segment) for segment in segments])
        groups = np.array_split(embeddings, segment_count // variant.averaged_count)
        features = map(compute_acoustic_features, subsample_evenly(segments, _MAX_FEATURE_SEGMENTS))
        means = np.array([group.mean(axis=0) for group in groups])
        return cls(variant, means, np.mean(list(features), axis=0))


class SpeechAnalysis(NamedTuple):
    """`seconds` is the net speech. If it can be scored but gets no ratio, `problem` says why."""

    seconds: float
    condition: RecordingCondition
    is_synthetic: bool
    problem: str
    against_wideband: EmbeddedSpeech
    against_narrowband: EmbeddedSpeech
    """Two narrowband files are limited to one band, so this can differ from the other."""

    def get_embedded(self, other: SpeechAnalysis) -> EmbeddedSpeech:
        """Return the embeddings that are scored against `other`."""
        return self.against_narrowband if other.condition.is_narrowband else self.against_wideband
