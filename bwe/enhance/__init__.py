"""Speech enhancement that reduces the effect of noise and reverberation on an extractor."""

from dataclasses import dataclass
from pathlib import Path

from bwe.audio import NARROWBAND_RATE, WIDEBAND_RATE, Audio
from bwe.audio.bandwidth import is_narrowband

DEFAULT_MODEL_PATH = Path(__file__).parent / "weights" / "mask.safetensors"


@dataclass(frozen=True)
class Enhance:
    """A transform that applies a mask or an autoencoder. Calling it imports PyTorch.

    `model` is a model file from the noise study; an empty string selects the bundled mask, which
    raises the EER of pretrained extractors.
    """

    model: str = ""

    version = 1

    def __call__(self, audio: Audio) -> Audio:
        """Return 16 kHz audio, or 8 kHz for narrowband `audio`, so that an extender can follow."""
        from bwe.enhance.networks import load_enhancer

        enhancer = load_enhancer(Path(self.model or DEFAULT_MODEL_PATH))
        wideband = audio.resample(WIDEBAND_RATE)
        enhanced = Audio(enhancer.enhance_samples(wideband.samples), WIDEBAND_RATE)
        return enhanced.resample(NARROWBAND_RATE) if is_narrowband(audio) else enhanced
