"""Audio file I/O and the signal processing that all layers share."""

from bwe.audio.decoding import decode_audio
from bwe.audio.io import (
    encode_audio,
    list_audio_paths,
    read_audio,
    read_audio_channels,
    write_audio,
)
from bwe.audio.signal import NARROWBAND_RATE, WIDEBAND_RATE, Audio, Transform

__all__ = [
    "NARROWBAND_RATE",
    "WIDEBAND_RATE",
    "Audio",
    "Transform",
    "decode_audio",
    "encode_audio",
    "list_audio_paths",
    "read_audio",
    "read_audio_channels",
    "write_audio",
]
