"""Encoding and decoding audio with a lossy codec."""

import io
from dataclasses import dataclass

import numpy as np
import soundfile

from bwe.audio import NARROWBAND_RATE, WIDEBAND_RATE, Audio, decode_audio
from bwe.audio.alignment import estimate_delay, remove_delay
from bwe.audio.blocks import concatenate_blocks
from bwe.audio.signal import fit_length
from bwe.augment.amr import transcode_amr
from bwe.errors import BweError

_WAV_SUBTYPES = {"g711": "ULAW", "g711a": "ALAW", "g726": "G721_32", "gsm": "GSM610"}
"""libsndfile's names. The 32 kbit/s mode of G.726 was first standardised as G.721."""
_G723_DELAY_SAMPLES, _G723_PADDING_SAMPLES = 60, 320


@dataclass(frozen=True)
class Codec:
    """`name` is a telephone codec of `CHANNELS`, or any encoder of FFmpeg.

    `rate` is in Hz. `kbps` is the bit rate, which a telephone codec ignores.
    """

    name: str
    rate: int = NARROWBAND_RATE
    kbps: float = 0

    @property
    def is_telephone(self) -> bool:
        return self.name in (*_WAV_SUBTYPES, "amr", "g723")

    def __str__(self) -> str:
        return self.name if self.is_telephone else f"{self.name} at {self.kbps:g} kbit/s"

    def __call__(self, audio: Audio) -> Audio:
        """Return `audio` encoded and decoded at `rate`, time-aligned and of the same duration."""
        audio = audio.resample(self.rate)
        return Audio(fit_length(self._transcode(audio), len(audio.samples)), self.rate)

    def _transcode(self, audio: Audio) -> np.ndarray:
        match self.name:
            case "amr":
                return transcode_amr(audio)
            case "g723":
                padded = Audio(np.pad(audio.samples, (0, _G723_PADDING_SAMPLES)), audio.rate)
                return _transcode_with_ffmpeg(padded, "g723_1", 6.3)[_G723_DELAY_SAMPLES:]
            case "opus":  # libsndfile maps compression levels 0 to 1 to 256 to 6 kbit/s.
                level = (256 - self.kbps) / 250
                return _transcode_with_sndfile(audio, "OGG", "OPUS", compression_level=level)
            case "mp3":
                return _remove_delay(audio, _transcode_mp3(audio, self.kbps))
            case name if name in _WAV_SUBTYPES:
                return _transcode_with_sndfile(audio, "WAV", _WAV_SUBTYPES[name])
            case name:
                return _remove_delay(audio, _transcode_with_ffmpeg(audio, name, self.kbps))


def _remove_delay(original: Audio, decoded: np.ndarray) -> np.ndarray:
    wideband_delay = estimate_delay(original, Audio(decoded, original.rate), 0.3)
    return remove_delay(decoded, round(wideband_delay * original.rate / WIDEBAND_RATE))


def _transcode_with_sndfile(
    audio: Audio, container: str, subtype: str, **options: float | str
) -> np.ndarray:
    file = io.BytesIO()
    soundfile.write(file, audio.to_pcm16(), audio.rate, subtype, format=container, **options)
    return decode_audio(file.getvalue(), subtype)[0].resample(audio.rate).samples


def _transcode_mp3(audio: Audio, kbps: float) -> np.ndarray:
    """libsndfile maps compression levels 0 to 1 to the bit rates of the MPEG version."""
    max_kbps, min_kbps = (
        (320, 32) if audio.rate >= 32000 else (160, 8) if audio.rate >= WIDEBAND_RATE else (64, 8)
    )
    level = min((max_kbps - kbps) / (max_kbps - min_kbps), 0.999)
    return _transcode_with_sndfile(
        audio, "MP3", "MPEG_LAYER_III", compression_level=level, bitrate_mode="CONSTANT"
    )


def _transcode_with_ffmpeg(audio: Audio, name: str, kbps: float) -> np.ndarray:
    import av

    try:
        encoder, decoder = av.CodecContext.create(name, "w"), av.CodecContext.create(name, "r")
        assert isinstance(encoder, av.AudioCodecContext)
        assert isinstance(decoder, av.AudioCodecContext)
        for context in (encoder, decoder):
            context.sample_rate, context.layout = audio.rate, "mono"
        encoder.bit_rate = round(1000 * kbps)
        encoder.format = (encoder.codec.audio_formats or [av.AudioFormat("s16")])[0]
        frame = av.AudioFrame.from_ndarray(audio.to_pcm16()[None], "s16", "mono")
        frame.sample_rate = audio.rate
        packets = encoder.encode(frame) + encoder.encode(None)
        decoder.extradata = encoder.extradata
        resampler = av.AudioResampler("flt", "mono", audio.rate)
        decoded = (frame for packet in packets for frame in decoder.decode(packet))
        blocks = (block for frame in decoded for block in resampler.resample(frame))
        return concatenate_blocks(block.to_ndarray()[0] for block in blocks)
    except av.FFmpegError, ValueError:
        raise BweError(
            f"{name} at {kbps:g} kbit/s cannot be encoded by this FFmpeg; "
            "use the original recording"
        ) from None
