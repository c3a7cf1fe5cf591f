"""Detection of signals that cannot be speech, without a model."""

from bwe.audio import WIDEBAND_RATE, Audio
from bwe.audio.bandwidth import has_constant_level
from bwe.features.mfcc import Mfcc

_SPAN_FRAMES = 10  # 0.1 s
_MIN_CEPSTRAL_STD = 3
"""Standard deviation of the span means: about 2 for stationary noise, 5 or more for vowels."""


def is_stationary(audio: Audio) -> bool:
    """Return True if level and spectrum are constant, as in silence, a tone or stationary noise."""
    if not has_constant_level(audio):
        return False
    cepstra = Mfcc()(audio.resample(WIDEBAND_RATE))[:, 1:]
    if (span_count := len(cepstra) // _SPAN_FRAMES) < 2:
        return True
    spans = cepstra[: span_count * _SPAN_FRAMES].reshape(span_count, _SPAN_FRAMES, -1)
    return bool(spans.mean(axis=1).std(axis=0).mean() < _MIN_CEPSTRAL_STD)
