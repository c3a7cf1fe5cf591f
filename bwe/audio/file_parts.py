"""Splitting of concatenated audio files into parts. A decoder would stop after the first part."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from bwe.audio import wav
from bwe.audio.blocks import MAX_MEMORY_BYTES
from bwe.audio.formats import (
    HEADER_BYTES,
    MAX_TAG_BYTES,
    MIN_PLACEHOLDER_SIZE,
    SIGNATURES,
    XING_FRAME,
    detect_container,
    parse_declared_size,
)
from bwe.audio.validation import create_truncation_error
from bwe.errors import BweError, emit_warning

_READ_BYTES = 1 << 20
_MAX_OGG_PAGE_BYTES, _MAX_MPEG_FRAME_BYTES = 65307, 1441
_G729_TAGS, _FFMPEG_G729_TAG = (0x133, 0x134), b"\x83\0"


class AudioFilePart(NamedTuple):
    """The byte range [`start`, `stop`) of one file within a concatenation.

    `header_patches` maps file offsets to corrected header bytes.
    """

    container: str
    header: bytes
    start: int
    stop: int
    wav_codec: int = 0
    header_patches: Mapping[int, bytes] = {}


class DecoderInput:
    """A file wrapper for the C decoders, whose `seek` returns -1 for an invalid offset.

    An exception inside their callbacks would print a traceback.
    """

    def __init__(self, file: Any) -> None:
        self._file, self.read, self.readinto, self.tell = file, file.read, file.readinto, file.tell

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except OSError, ValueError, OverflowError:
            return -1


def iterate_file_parts(file: IO[bytes], name: str, is_piped: bool) -> Iterator[AudioFilePart]:
    """Yield each part of `file`, skipping tags. If `is_piped`, a WAV may declare any size."""
    start, file_size = 0, file.seek(0, os.SEEK_END)
    while start < file_size:
        file.seek(start)
        header = file.read(HEADER_BYTES)
        container = detect_container(header)
        if container == "ID3":
            start += _parse_id3_size(header)
            continue
        if start and not container and file_size - start <= MAX_TAG_BYTES:  # A trailing tag.
            return
        part = AudioFilePart(container, header, start, file_size)
        if container == "WAV":
            part = _parse_wav_part(file, part, name, is_piped)
        else:
            part = part._replace(stop=_find_next_part(file, part))
        if part.stop - start < parse_declared_size(container, header):
            raise create_truncation_error(name)
        if container == "Ogg" and not _has_complete_last_page(file, part):
            raise create_truncation_error(name)
        yield part
        start = part.stop


@contextmanager
def open_file_part(file: IO[bytes], part: AudioFilePart) -> Iterator[IO[bytes]]:
    """Yield `part` as a separate file object, with its `header_patches` applied."""
    if (part.start, part.stop) == (0, file.seek(0, os.SEEK_END)) and not part.header_patches:
        file.seek(0)
        yield file
        return
    with tempfile.SpooledTemporaryFile(MAX_MEMORY_BYTES) as temp_file:
        file.seek(part.start)
        for offset in range(part.start, part.stop, _READ_BYTES):
            temp_file.write(file.read(min(_READ_BYTES, part.stop - offset)))
        for offset, value in part.header_patches.items():
            temp_file.seek(offset - part.start)
            temp_file.write(value)
        temp_file.seek(0)
        yield temp_file


def _parse_id3_size(header: bytes) -> int:
    """Return the tag size: the header, the body (a 4 × 7-bit size field) and an optional footer."""
    body_size = header[6] << 21 | header[7] << 14 | header[8] << 7 | header[9]
    return 10 + body_size + (10 if header[5] & 0x10 else 0)


def _find_next_part(file: IO[bytes], remainder: AudioFilePart) -> int:
    """Return the offset of the next file of the same container in `remainder`, or its `stop`."""
    container, start, stop = remainder.container, remainder.start, remainder.stop
    if not container:
        return stop
    if container == "MPEG":  # Every frame has that signature, so only a tag marks a new file.
        pattern = SIGNATURES["ID3"] + b"|" + XING_FRAME
        # Some tools put a second Xing frame right after the first.
        return _find_pattern(file, pattern, start + _MAX_MPEG_FRAME_BYTES, stop)
    signature = re.match(SIGNATURES[container], remainder.header, re.DOTALL)
    assert signature
    return _find_pattern(file, SIGNATURES[container], start + signature.end(), stop)


def _find_pattern(file: IO[bytes], pattern: bytes, start: int, stop: int) -> int:
    for offset in range(start, stop, _READ_BYTES):
        file.seek(offset)
        block = file.read(min(_READ_BYTES + HEADER_BYTES, stop - offset))
        if match := re.search(pattern, block, re.DOTALL):
            return offset + match.start()
    return stop


def _has_complete_last_page(file: IO[bytes], part: AudioFilePart) -> bool:
    """Check the size of the last Ogg page, since many recorders omit the end-of-stream flag."""
    tail_offset = file.seek(max(part.stop - _MAX_OGG_PAGE_BYTES, part.start))
    page = file.read(part.stop - tail_offset).rpartition(b"OggS\0")[2]
    if len(page) < 22:
        return False
    declared_size = 22 + page[21] + sum(page[22 : 22 + page[21]])  # Includes the segment table.
    return declared_size <= len(page) <= declared_size + MAX_TAG_BYTES


def _parse_wav_part(
    file: IO[bytes], remainder: AudioFilePart, name: str, is_piped: bool
) -> AudioFilePart:
    """Return the WAV at the start of `remainder`. Raise `BweError` if it is truncated."""
    header = wav.read_header(file, remainder.start)
    if not header or header.data_offset > remainder.stop:
        raise create_truncation_error(name)
    patches = {header.codec_offset: _FFMPEG_G729_TAG} if header.codec in _G729_TAGS else {}
    stop = wav.find_declared_end(file, header, remainder.stop)
    if stop is None:
        stop = _find_pattern(file, SIGNATURES["WAV"], header.data_offset, remainder.stop)
        data_size = stop - header.data_offset
        if data_size >= 256**header.size_field_bytes:
            raise BweError(f"{name}: exceeds the 4 GiB size limit of WAV; convert it to FLAC")
        size_field = data_size.to_bytes(header.size_field_bytes, header.byte_order)
        patches[header.size_field_offset] = size_field
        if not is_piped and 0 < header.data_size < MIN_PLACEHOLDER_SIZE:
            # Some writers include the header in the size. A further 50 ms short means truncation.
            tolerance_bytes = header.data_offset - remainder.start + header.bytes_per_second / 20
            if header.data_size - data_size > tolerance_bytes:
                raise create_truncation_error(name)
            emit_warning(
                f"{name}: its header declares {header.data_size} bytes of audio; "
                f"all {data_size} are read"
            )
    return remainder._replace(stop=stop, wav_codec=header.codec, header_patches=patches)
