"""Embedding speech in the same way for a case's recordings and for a set's clips."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bwe.audio import NARROWBAND_RATE, Audio
from bwe.embed.extractor import Extractor
from bwe.embed.pipeline import SpeechSelection, prepare_audio
from bwe.extend import Extender, compute_extender_identity
from bwe.features import EnergyVad, Mfcc
from bwe.forensic.condition import RecordingCondition


@dataclass(frozen=True)
class Embedder:
    """An extractor, and the extender of `method` that narrowband speech passes first."""

    extractor: Extractor
    extender: Extender
    method: str

    def __call__(self, speech: Audio) -> np.ndarray:
        """Embed the output of `RecordingCondition.limit_band`."""
        if speech.rate == NARROWBAND_RATE and self.uses_extender:
            speech = self.extender(speech).quantise()
        return (
            prepare_audio(self.extractor, speech, SpeechSelection.PRESELECTED)
            .compute_embedding()
            .embedding
        )

    @property
    def uses_extender(self) -> bool:
        return self.extractor.rate > NARROWBAND_RATE and type(self.extender) is not Extender

    def describe_treatment(self, condition: RecordingCondition) -> str:
        if condition.is_narrowband and self.uses_extender:
            return f"extended by {self.method}"
        return f"resampled to {self.extractor.rate} Hz, not extended"

    @cached_property
    def fingerprint(self) -> list[object]:
        """All that its embeddings depend on, as JSON-serialisable values."""
        extractor = self.extractor
        front_end = Mfcc.version, EnergyVad.version
        return [
            extractor.get_fingerprint_inputs(),
            extractor.version,
            front_end,
            self.method,
            compute_extender_identity(self.extender),
        ]
