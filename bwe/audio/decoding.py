"""Decoding of a complete audio file in any supported format.

Each format has one decoder: libsndfile if `_is_sndfile_format`, otherwise FFmpeg.
"""

import io
import os
import re
import shutil
import tempfile
from typing import IO

import soundfile

from bwe.audio.audio_channels import concatenate_recordings
from bwe.audio.blocks import MAX_MEMORY_BYTES
from bwe.audio.file_parts import AudioFilePart, iterate_file_parts, open_file_part
from bwe.audio.formats import (
    HEADER_BYTES,
    HEADERLESS_FORMATS,
    UNSUPPORTED_SUFFIXES,
    detect_container,
    get_suffix,
)
from bwe.audio.signal import Audio
from bwe.audio.sndfile import decode_with_sndfile
from bwe.audio.validation import validate_rate_and_duration
from bwe.errors import BweError

_SNDFILE_WAV_CODECS = {
    0x01: "PCM",
    0x02: "Microsoft ADPCM",
    0x03: "float",
    0x06: "A-law",
    0x07: "µ-law",
    0x11: "IMA ADPCM",
    0x31: "GSM",
    0x38: "NMS ADPCM",
    0x40: "G.721",
}


def decode_audio(data: bytes | IO[bytes], name: str, *, is_piped: bool = False) -> list[Audio]:
    """Return the audio channels of all tracks of a file, in track order.

    The suffix of `name` selects the format of a headerless file. If `is_piped`, a wrong data size
    in a WAV header is accepted.
    """
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    if not file.seekable():
        with tempfile.SpooledTemporaryFile(MAX_MEMORY_BYTES) as temp_file:
            shutil.copyfileobj(file, temp_file)
            return decode_audio(temp_file, name, is_piped=True)
    file.seek(0)
    if not (header := file.read(HEADER_BYTES)):
        raise BweError(f"{name}: is not audio, but an empty file; replace or remove it")
    suffix = get_suffix(name)
    has_headerless_suffix = suffix in HEADERLESS_FORMATS or suffix in UNSUPPORTED_SUFFIXES
    if has_headerless_suffix and detect_container(header) in ("", "MPEG"):
        audio_channels = _decode_headerless(file, name)
    else:
        parts = list(iterate_file_parts(file, name, is_piped))
        recordings = [_decode_part(file, part, name) for part in parts]
        audio_channels = concatenate_recordings(recordings, name)
    if not audio_channels or not any(len(audio.samples) for audio in audio_channels):
        raise BweError(f"{name}: contains no samples; replace or remove it")
    validate_rate_and_duration(len(audio_channels[0].samples), audio_channels[0].rate, name)
    return audio_channels


def _decode_headerless(file: IO[bytes], name: str) -> list[Audio]:
    if not (raw_format := HEADERLESS_FORMATS.get(get_suffix(name))):
        raise BweError(f"{name}: {UNSUPPORTED_SUFFIXES[get_suffix(name)]}")
    file.seek(0)
    if raw_format.codec in soundfile.available_subtypes("RAW"):
        return decode_with_sndfile(file, name, raw_format)
    from bwe.audio.ffmpeg import decode_with_ffmpeg

    part = AudioFilePart("", b"", 0, file.seek(0, os.SEEK_END))
    return decode_with_ffmpeg(file, name, part, raw_format)


def _decode_part(file: IO[bytes], part: AudioFilePart, name: str) -> list[Audio]:
    if part.container == "SPHERE" and re.search(rb"u-?law,embedded-shorten", part.header):
        raise BweError(
            f"{name}: is µ-law SPHERE compressed by shorten, which is unsupported; convert it with "
            "`sph2pipe -f wav -p IN OUT.wav`, or list `sph2pipe -f wav -p IN |` in a wav.scp"
        )
    with open_file_part(file, part) as part_file:
        if _is_sndfile_format(part):
            return decode_with_sndfile(part_file, name)
        from bwe.audio.ffmpeg import decode_with_ffmpeg

        return decode_with_ffmpeg(part_file, name, part)


def _is_sndfile_format(part: AudioFilePart) -> bool:
    if part.container == "FLAC":  # The 36-bit sample count is 0 if it was written to a pipe.
        return int.from_bytes(part.header[21:26]) % 2**36 > 0
    if part.container == "Ogg":
        track_count = part.header.count(b"OggS\0\x02")
        return track_count == 1 and part.header[28:].startswith((b"OpusHead", b"\x01vorbis"))
    return part.wav_codec in _SNDFILE_WAV_CODECS or part.container in ("AIFF", "AU", "Wave64")
