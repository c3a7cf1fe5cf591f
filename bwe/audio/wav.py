"""Location of the samples in a WAV file. Recorders and pipes often declare a wrong size."""

import re
from typing import IO, Literal, NamedTuple

from bwe.audio.formats import HEADER_BYTES, MAX_TAG_BYTES, detect_container

_WAVE_FORMAT_EXTENSIBLE = 0xFFFE


class WavHeader(NamedTuple):
    """Parsed WAV header fields. Offsets are in bytes from the start of the file."""

    byte_order: Literal["big", "little"]
    codec: int
    codec_offset: int
    bytes_per_second: int
    data_size: int
    size_field_offset: int
    size_field_bytes: int
    data_offset: int


def read_header(file: IO[bytes], start: int) -> WavHeader | None:
    """Parse the RIFF, RIFX or RF64 chunks up to the data chunk. Return None if it is missing."""
    file.seek(start)
    byte_order: Literal["big", "little"] = "big" if file.read(4) == b"RIFX" else "little"
    codec = codec_offset = bytes_per_second = 0
    ds64_size_field, offset = None, start + 12
    while True:
        file.seek(offset)
        chunk_id = file.read(4)
        chunk_size = int.from_bytes(file.read(4), byte_order)
        body = file.read(26)
        offset += 8
        if chunk_id == b"fmt ":
            codec, codec_offset = int.from_bytes(body[:2], byte_order), offset
            bytes_per_second = int.from_bytes(body[8:12], byte_order)
            if codec == _WAVE_FORMAT_EXTENSIBLE:
                codec = int.from_bytes(body[24:26], byte_order)
        elif chunk_id == b"ds64":
            ds64_size_field = int.from_bytes(body[8:16], byte_order), offset + 8, 8
        elif chunk_id == b"data":
            size_field = ds64_size_field or (chunk_size, offset - 4, 4)
            return WavHeader(byte_order, codec, codec_offset, bytes_per_second, *size_field, offset)
        elif len(chunk_id) < 4 or b"\0" in chunk_id:
            return None
        offset += chunk_size + chunk_size % 2


def find_declared_end(file: IO[bytes], header: WavHeader, file_size: int) -> int | None:
    """Return the end offset of the WAV, including trailing chunks.

    Return None if the data size in `header` is wrong.
    """
    offset = header.data_offset + header.data_size
    while offset < file_size:
        file.seek(offset)
        chunk = file.read(HEADER_BYTES)
        if chunk[0] == 0:  # Not every writer pads a chunk of odd size.
            offset, chunk = offset + 1, chunk[1:]
        if detect_container(chunk) not in ("", "MPEG"):
            return offset
        chunk_end = offset + 8 + int.from_bytes(chunk[4:8], header.byte_order)
        if not re.match(rb"[\w ]{4}", chunk) or chunk_end > file_size:
            return file_size if header.data_size and _is_trailer(file, offset, file_size) else None
        offset = chunk_end
    return offset if offset == file_size else None


def _is_trailer(file: IO[bytes], offset: int, file_size: int) -> bool:
    """Return True if the bytes from `offset` on are a tag or padding rather than samples."""
    file.seek(offset)
    if file_size - offset <= MAX_TAG_BYTES or file.read(8) == b"APETAGEX":
        return True
    file.seek(offset)
    return not any(block.strip(b"\0") for block in iter(lambda: file.read(1 << 16), b""))
