"""Identifying the lossy codec that a file is stored in."""

from contextlib import suppress
from typing import IO

import numpy as np
import soundfile

from bwe.audio.formats import HEADERLESS_FORMATS, get_suffix
from bwe.augment.codecs import Codec

_TELEPHONE_DECODERS = {
    "pcm_mulaw": "g711",
    "pcm_alaw": "g711",
    "ulaw": "g711",
    "alaw": "g711",
    "gsm": "gsm",
    "gsm_ms": "gsm",
    "amr_nb": "amr",
    "g723_1": "g723",
    "adpcm_g726": "g726",
    "adpcm_g726le": "g726",
    "g726le": "g726",
}
"""Maps FFmpeg's and libsndfile's names to those of `TELEPHONE_CODECS`."""
TRANSPARENT_KBPS = 32
"""At this bit rate and above, a codec is not simulated."""
_KBPS_STEPS = np.array([6, 8, 12, 16, 24, TRANSPARENT_KBPS])


def _build_codec(decoder: str, rate: int, kbps: float) -> Codec:
    step = int(_KBPS_STEPS[abs(np.log(_KBPS_STEPS / kbps)).argmin()])
    return Codec(_TELEPHONE_DECODERS.get(decoder, decoder), rate, step)


def probe_codec(file: IO[bytes], file_name: str) -> Codec | None:
    """Return the codec that a file's header or suffix specifies, or None for PCM."""
    if headerless := HEADERLESS_FORMATS.get(get_suffix(file_name)):
        codec = _build_codec(
            headerless.codec.lower(),
            headerless.rate,
            8 if headerless.codec == "g729" else TRANSPARENT_KBPS,
        )
        return None if headerless.codec == "PCM_16" else codec
    with suppress(soundfile.LibsndfileError):
        if soundfile.info(file).subtype.startswith(("PCM", "FLOAT", "DOUBLE")):
            return None
    import av

    file.seek(0)
    try:
        with av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            stream, byte_count, ticks = container.streams.audio[0], 0, 0
            for packet in container.demux(stream):
                byte_count, ticks = byte_count + packet.size, ticks + (packet.duration or 0)
            context, seconds = stream.codec_context, ticks * (stream.time_base or 0)
            name, rate, channel_count = context.codec.canonical_name, context.rate, context.channels
    except av.FFmpegError, AttributeError, IndexError:  # FFmpeg does not know its codec.
        return None
    kbps = (
        8 * byte_count / 1000 / float(seconds) / channel_count
        if seconds and byte_count
        else TRANSPARENT_KBPS
    )
    return _build_codec(name, rate, kbps)
