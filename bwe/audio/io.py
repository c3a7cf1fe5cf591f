"""Listing, reading and writing audio files."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import soundfile

from bwe.audio.audio_channels import select_audio_channel
from bwe.audio.blocks import MAX_MEMORY_BYTES
from bwe.audio.decoding import decode_audio
from bwe.audio.formats import AUDIO_SUFFIXES, HEADER_BYTES, detect_container, get_suffix
from bwe.audio.signal import Audio
from bwe.errors import BweError, emit_warning
from bwe.util.files import write_atomically

_DOCUMENT_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".pdf")
_IMAGE_SUFFIXES = (".jpg", ".png", ".heic")
_BACKUP_SUFFIXES = (".bak", ".orig", ".old", ".tmp", ".part", ".crdownload", "~")
_MAX_PRELOAD_BYTES = 4 << 20  # Preloading avoids a decoder's many small reads and seeks.
_OUTPUT_CONTAINERS = {".wav": "WAV", ".flac": "FLAC"}


def list_audio_paths(directory: Path | str) -> list[Path]:
    """Return the sorted paths of the audio files under `directory`.

    Symbolic links are followed, and hidden directories are skipped.
    """
    return [Path(directory, name) for name in list_audio_names(directory)]


def list_audio_names(directory: Path | str) -> list[str]:
    """Like `list_audio_paths`, but return strings relative to `directory`, which is much faster.

    A file with an unknown suffix is included if its header matches an audio signature. Other binary
    files may still be recordings, so they are reported in a warning.
    """
    if not Path(directory).is_dir():
        raise BweError(f"{directory}: no such directory; check the path")
    names: list[str] = []
    skipped_names: list[str] = []
    for name, entry in _walk_directory(str(directory), ""):
        is_hidden = entry.name.startswith(".")
        if get_suffix(entry.name) in AUDIO_SUFFIXES:
            (skipped_names if is_hidden else names).append(name)
        elif not is_hidden and get_suffix(entry.name) not in _DOCUMENT_SUFFIXES + _IMAGE_SUFFIXES:
            header = _read_header(entry)
            if detect_container(header) and not entry.name.lower().endswith(_BACKUP_SUFFIXES):
                names.append(name)
            elif not header.isascii() or b"\0" in header or not entry.is_file():
                skipped_names.append(name)
    if skipped_names:
        emit_warning(
            f"{directory}: {len(skipped_names)} file(s) are skipped as hidden, backups or not "
            f"recognised as audio: {', '.join(skipped_names[:3])}; "
            "rename or convert any that is a recording"
        )
    return names


def _walk_directory(directory: str, prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.startswith(("._", "__MACOSX")):
            continue
        if not entry.is_dir():
            yield prefix + entry.name, entry
        elif not entry.name.startswith(".") and not _is_symlink_cycle(entry):
            yield from _walk_directory(entry.path, f"{prefix}{entry.name}/")


def _is_symlink_cycle(entry: os.DirEntry[str]) -> bool:
    """Return True if `entry` is a symbolic link to one of its parent directories."""
    return entry.is_symlink() and any(map(Path(entry).samefile, Path(entry).parents))


def _read_header(entry: os.DirEntry[str]) -> bytes:
    if not entry.is_file() or not os.access(entry, os.R_OK):
        return b"\0"
    with Path(entry).open("rb") as file:
        return file.read(HEADER_BYTES)


def require_audio_names(directory: Path) -> list[str]:
    """Return `list_audio_names(directory)`. Raise `BweError` if it is empty."""
    if not (names := list_audio_names(directory)):
        raise BweError(f"{directory}: contains no audio; check the path")
    return names


def remove_audio_suffix(path: Path) -> Path:
    """Remove an audio suffix only. Others stay, as in the Asterisk call id 1700000000.42."""
    return path.with_suffix("") if path.suffix.lower() in AUDIO_SUFFIXES else path


def read_audio_channels(path: Path | str) -> list[Audio]:
    """Read the audio channels of all tracks. If all of a track's are identical, one is returned."""
    with Path(path).open("rb") as file:
        is_small = 0 < os.fstat(file.fileno()).st_size <= _MAX_PRELOAD_BYTES
        return decode_audio(file.read() if is_small else file, str(path))


def read_archive_entry(ark_path: Path, offset: int) -> list[Audio]:
    """Read the audio channels of the WAV at byte `offset` of a Kaldi archive from `wav-copy`."""
    name = f"{ark_path}:{offset}"
    with ark_path.open("rb") as file:
        remaining_bytes = file.seek(0, os.SEEK_END) - offset
        file.seek(offset if remaining_bytes > 0 else 0)
        header = file.read(12)
        size = 8 + int.from_bytes(header[4:8], "little")
        if detect_container(header) != "WAV" or not len(header) < size <= remaining_bytes:
            raise BweError(
                f"{name}: no complete WAV with a declared size starts at this offset; "
                "write the archive and its wav.scp again, with `wav-copy`"
            )
        return decode_audio(header + file.read(size - len(header)), name)


def read_audio(path: Path | str, channel: int = 0) -> Audio:
    """Read mono audio at the file's sampling rate.

    `channel` is the 1-based audio channel, or 0 for automatic selection; see
    `select_audio_channel`.
    """
    return select_audio_channel(read_audio_channels(path), str(path), channel)


def _write_pcm16(
    file: bytes | IO[bytes], audio_channels: Sequence[Audio], container: str, tag: str = ""
) -> None:
    rate = audio_channels[0].rate
    with soundfile.SoundFile(
        file, "w", rate, len(audio_channels), "PCM_16", format=container
    ) as audio_file:
        if tag:
            audio_file.software = tag
        for blocks in zip(*(audio.iterate_pcm16_blocks() for audio in audio_channels), strict=True):
            audio_file.write(np.stack(blocks, axis=1))


def encode_audio(*audio_channels: Audio, container: str = "WAV") -> bytes:
    """Encode `audio_channels` as 16-bit PCM in `container`. Kaldi reads only 16-bit PCM WAV."""
    _write_pcm16(buffer := io.BytesIO(), audio_channels, container)
    return buffer.getvalue()


def write_wav_stream(stream: IO[bytes], *audio_channels: Audio) -> None:
    """Write 16-bit WAV with the correct size in its header to `stream`, which may be a pipe."""
    with tempfile.SpooledTemporaryFile(MAX_MEMORY_BYTES) as file:
        _write_pcm16(file, audio_channels, "WAV")
        file.seek(0)
        shutil.copyfileobj(file, stream)


def write_audio(path: Path | str, *audio_channels: Audio, tag: str = "") -> None:
    """Write a 16-bit WAV or FLAC file, and create its directory. `tag` is the software tag."""
    container = get_output_container(Path(path))
    with write_atomically(Path(path)) as temp_path:
        try:
            _write_pcm16(os.fsencode(temp_path), audio_channels, container, tag)
        except soundfile.LibsndfileError:
            raise BweError(
                f"{path}: cannot be written; check its permissions and the free space"
            ) from None


def read_software_tag(path: Path) -> str:
    """Return the software tag that `write_audio` or another program set, or an empty string."""
    try:
        with soundfile.SoundFile(os.fsencode(path)) as audio_file:
            return audio_file.software.partition(" (libsndfile")[0]
    except soundfile.LibsndfileError, TypeError:  # A .raw suffix raises TypeError.
        return ""


def get_output_container(path: Path) -> str:
    """Return the container format that `write_audio` uses for `path`."""
    if path.suffix.lower() not in _OUTPUT_CONTAINERS:
        raise BweError(f"{path}: only lossless formats are written; use the suffix .wav or .flac")
    return _OUTPUT_CONTAINERS[path.suffix.lower()]
