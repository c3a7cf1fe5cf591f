"""Decoding with libsndfile, which is fast to load."""

from collections.abc import Iterator
from typing import IO

import numpy as np
import soundfile

from bwe.audio.audio_channels import split_audio_channels
from bwe.audio.blocks import BLOCK_SIZE, concatenate_blocks, iterate_block_starts
from bwe.audio.file_parts import DecoderInput
from bwe.audio.formats import MAX_TAG_BYTES, HeaderlessFormat
from bwe.audio.signal import FULL_SCALE, Audio
from bwe.audio.validation import (
    create_codec_error,
    create_truncation_error,
    require_finite,
    validate_rate_and_duration,
)
from bwe.errors import BweError


class _SequentialSoundFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Prevent soundfile from seeking after each read, which disrupts the Opus decoder."""
        return False


def decode_with_sndfile(
    file: IO[bytes], name: str, raw_format: HeaderlessFormat | None = None
) -> list[Audio]:
    """Return the audio channels of `file`, which must be positioned at offset 0."""
    format_args = (raw_format.rate, 1, raw_format.codec, "FILE", "RAW") if raw_format else ()
    try:
        audio_file = _SequentialSoundFile(DecoderInput(file), "r", *format_args)
    except soundfile.LibsndfileError as error:
        raise create_codec_error(name, error.error_string.rstrip(".")) from None
    with audio_file:
        validate_rate_and_duration(audio_file.frames, audio_file.samplerate, name)
        try:
            samples = concatenate_blocks(_read_blocks(audio_file, name))
        except soundfile.LibsndfileError:
            raise create_truncation_error(name) from None
        if len(samples) < audio_file.frames:
            raise create_truncation_error(name)
        if audio_file.format == "FLAC" and len(file.read(MAX_TAG_BYTES + 1)) > MAX_TAG_BYTES:
            raise BweError(f"{name}: is longer than its header declares; export it again")
        return split_audio_channels(samples, audio_file.samplerate)


def _read_blocks(audio_file: _SequentialSoundFile, name: str) -> Iterator[np.ndarray]:
    block_size = max(BLOCK_SIZE // audio_file.channels, 1)
    is_16_bit = audio_file.subtype in ("PCM_16", "ULAW", "ALAW")
    for start in iterate_block_starts(audio_file.frames, block_size):
        frame_count = min(block_size, audio_file.frames - start)
        if is_16_bit:  # NumPy converts to float much faster than libsndfile.
            yield audio_file.read(frame_count, "int16", always_2d=True) * np.float32(1 / FULL_SCALE)
        else:
            yield require_finite(audio_file.read(frame_count, "float32", always_2d=True), name)
