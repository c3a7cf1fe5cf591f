"""Decoding with FFmpeg. It is slow to load, so callers import this module lazily."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import IO, Any

import av
import numpy as np
from av.container import InputContainer

from bwe.audio.audio_channels import concatenate_recordings, split_audio_channels
from bwe.audio.blocks import concatenate_blocks
from bwe.audio.file_parts import AudioFilePart, DecoderInput
from bwe.audio.formats import CODEC_SUFFIX_HINT, XING_FRAME, HeaderlessFormat
from bwe.audio.signal import Audio
from bwe.audio.validation import (
    create_codec_error,
    create_truncation_error,
    require_finite,
    validate_rate_and_duration,
)
from bwe.errors import BweError, emit_warning

_TOLERANCE_SECONDS = 0.2  # Lossy formats pad their ends.
_MP3_PADDING_FRAMES = 4  # Maximum encoder padding that an MP3 decoder drops.


def decode_with_ffmpeg(
    file: IO[bytes], name: str, part: AudioFilePart, raw_format: HeaderlessFormat | None = None
) -> list[Audio]:
    """Return the audio channels of all audio tracks, in track order."""
    # An empty protocol whitelist prevents a playlist from opening other files or hosts.
    options = {"protocol_whitelist": "none"}
    if raw_format and raw_format.bits_per_sample:
        options["code_size"] = str(raw_format.bits_per_sample)

    def open_container() -> InputContainer:
        file.seek(0)
        source: Any = DecoderInput(file)
        return av.open(source, "r", raw_format and raw_format.codec, options)

    try:
        with open_container() as container:
            if not (track_count := len(container.streams.audio)):
                raise BweError(f"{name}: is not audio, and has no audio track; remove it")
            audio_channels = _decode_track(container, 0, part, name)
        # One pass per track, since only one track at a time can be streamed to disk.
        for track_index in range(1, track_count):
            with open_container() as container:
                audio_channels += _decode_track(container, track_index, part, name)
    except av.FFmpegError, ValueError, OSError:
        if raw_format or part.container not in ("", "MPEG"):
            raise create_truncation_error(name) from None
        raise BweError(
            f"{name}: is not audio of a known format; convert it to WAV, or if it has no header, "
            f"{CODEC_SUFFIX_HINT}"
        ) from None
    return audio_channels


def _decode_track(
    container: InputContainer, track_index: int, part: AudioFilePart, name: str
) -> list[Audio]:
    """Decode one track, whose sampling rate and audio channel layout may change mid-stream."""
    stream = container.streams.audio[track_index]
    if stream.codec_context is None:
        raise create_codec_error(name, f"no decoder for track {track_index + 1}")
    lost_seconds: list[float] = []
    frame_groups = groupby(
        _decode_frames(container, stream, lost_seconds),
        lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name),
    )
    segments = []
    for (rate, *_), frames in frame_groups:
        samples = require_finite(concatenate_blocks(_convert_frames(frames, name)), name)
        segments.append(split_audio_channels(samples, rate))
    audio_channels = concatenate_recordings(segments, name)
    decoded_seconds = audio_channels[0].duration_seconds if audio_channels else 0
    if sum(lost_seconds) > decoded_seconds:
        raise create_codec_error(name, f"it does not decode as {stream.codec_context.name}")
    if sum(lost_seconds) > _TOLERANCE_SECONDS or _is_truncated(decoded_seconds, stream, part):
        raise create_truncation_error(name)
    if lost_seconds:  # For example, the recorder stopped in the middle of a frame.
        emit_warning(f"{name}: {sum(lost_seconds):.2f} s of it cannot be decoded, and is skipped")
    return audio_channels


def _decode_frames(
    container: InputContainer, stream: av.AudioStream, lost_seconds: list[float]
) -> Iterator[av.AudioFrame]:
    """Yield decoded frames, and append the duration of each corrupt packet to `lost_seconds`."""
    decoder: Any = stream.codec_context
    # FFmpeg's native Opus decoder leaves spectral images above the band of a narrowband call.
    if decoder.name == "opus":
        decoder = av.CodecContext.create("libopus", "r")
        decoder.extradata = stream.codec_context.extradata
        decoder.layout = stream.codec_context.layout
    for packet in container.demux(stream):
        try:
            yield from decoder.decode(packet)
        except av.FFmpegError:
            packet_seconds = float((packet.duration or 0) * (packet.time_base or 0))
            lost_seconds.append(packet_seconds or _TOLERANCE_SECONDS)


def _convert_frames(frames: Iterable[av.AudioFrame], name: str) -> Iterator[np.ndarray]:
    float_converter, sample_count = av.AudioResampler(format="fltp"), 0
    for frame in frames:
        sample_count += frame.samples
        validate_rate_and_duration(sample_count, frame.sample_rate, name)
        yield from (block.to_ndarray().T for block in float_converter.resample(frame))


def _is_truncated(decoded_seconds: float, stream: av.AudioStream, part: AudioFilePart) -> bool:
    """Return True if a header declares a longer duration than `decoded_seconds`.

    Only Xing, MP4 and SPHERE headers are checked. For other formats FFmpeg estimates the duration.
    """
    codec = stream.codec_context
    if xing_match := re.match(XING_FRAME, part.header, re.DOTALL):
        frame_count = int.from_bytes(xing_match[2]) if xing_match[1][0] & 1 else 0
        return decoded_seconds * codec.rate < (frame_count - _MP3_PADDING_FRAMES) * codec.frame_size
    declared_seconds = float((stream.duration or 0) * (stream.time_base or 0))
    total_seconds = decoded_seconds * codec.layout.nb_channels
    if part.container == "SPHERE" and abs(declared_seconds - total_seconds) < 0.01:
        return False  # Some corpora count the samples of both audio channels.
    is_shorter = decoded_seconds < declared_seconds - _TOLERANCE_SECONDS
    return is_shorter and part.container in ("MP4", "SPHERE")
