"""Detection of clips without speech. Borderline clips pass, since a rejection stops the run."""

from bwe.audio import Audio
from bwe.embed.extractor import MIN_SPEECH_SECONDS
from bwe.embed.settings import CONTEXT_FRAMES
from bwe.features import EnergyVad, Mfcc
from bwe.features.stationarity import is_stationary


def is_speechless(audio: Audio, mfcc: Mfcc, vad: EnergyVad) -> bool:
    """Return whether `audio` has too little speech for at least one extractor type to embed it."""
    if audio.duration_seconds < MIN_SPEECH_SECONDS or is_stationary(audio):
        return True
    return bool(vad(mfcc(audio)).sum() < CONTEXT_FRAMES)
