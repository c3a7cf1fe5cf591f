"""A transmission channel, and the fixed channels that users select by name.

`bwe.augment.sampling` draws random channels, and `bwe.forensic.condition` estimates one from a
recording.
"""

from dataclasses import dataclass

from bwe.audio import NARROWBAND_RATE, Audio, Transform
from bwe.audio.signal import fit_length
from bwe.augment.codecs import Codec
from bwe.augment.stages import BandPass
from bwe.augment.transforms import Resample
from bwe.util.options import require_choice


@dataclass(frozen=True)
class Channel:
    """Noise, filters, codecs and other `stages`, each of which preserves duration and timing."""

    stages: tuple[Transform, ...] = ()

    def __call__(self, audio: Audio) -> Audio:
        """Apply the stages in order, and round the result to 16 bits."""
        output = audio
        for stage in self.stages:
            output = stage(output)
        if output.rate == audio.rate:  # Resampling down and up rounds an odd length.
            output = Audio(fit_length(output.samples, len(audio.samples)), audio.rate)
        return output.quantise()


TELEPHONE_CODECS = {name: Codec(name) for name in ("g711", "g711a", "g726", "amr", "gsm", "g723")}
TELEPHONE_CODECS["opus"] = Codec("opus", kbps=8)
TELEPHONE_BAND = Resample(NARROWBAND_RATE), BandPass(250, 3450)
"""The stages that pass 300–3400 Hz."""
CHANNELS = {
    "plain": Channel((Resample(NARROWBAND_RATE),)),
    "telephone": Channel(TELEPHONE_BAND),
    **{name: Channel((*TELEPHONE_BAND, codec)) for name, codec in TELEPHONE_CODECS.items()},
}


@dataclass(frozen=True)
class Narrow:
    """Send audio through one of `CHANNELS`. The result is time-aligned 16-bit audio at 8 kHz."""

    channel: str = "plain"

    version = 1

    def __post_init__(self) -> None:
        require_choice("--channel", self.channel, CHANNELS)

    def __call__(self, audio: Audio) -> Audio:
        return CHANNELS[self.channel](audio)
