"""Reading the source of a pipe: a file, an archive entry, a command or standard input."""

import subprocess
import sys
import tempfile
from pathlib import Path

from bwe.audio import Audio, decode_audio, read_audio_channels
from bwe.audio.io import read_archive_entry
from bwe.errors import BweError, format_last_line

SOURCE_VERSION = 1
"""Increment when decoding or level normalisation changes a file's samples."""


def parse_archive_location(source: str) -> tuple[Path, int] | None:
    """Return the path and offset of a `source` such as `wav.ark:17`.

    Return None if `source` has another form, or if a file with that exact name exists.
    """
    ark_path, _, offset = source.rpartition(":")
    if ark_path and offset.isdecimal() and not Path(source).exists():
        return Path(ark_path), int(offset)
    return None


def read_source(source: str) -> tuple[list[Audio], str]:
    """Return the audio channels of `source`, and its name for error messages."""
    if source == "-":
        return decode_audio(sys.stdin.buffer, "standard input", is_piped=True), "standard input"
    if archive_location := parse_archive_location(source):
        return read_archive_entry(*archive_location), source
    if not source.endswith("|"):
        return read_audio_channels(Path(source)), source
    name = f"the command `{source}`"
    with tempfile.TemporaryFile() as output:
        process = subprocess.run(
            ["bash", "-o", "pipefail", "-c", source[:-1]],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            check=False,
        )
        if process.returncode:
            raise BweError(
                f"{name} failed with status {process.returncode}"
                f"{format_last_line(process.stderr)}; "
                "run it in a shell, and correct its line in wav.scp"
            )
        output.seek(0)
        return decode_audio(output, name, is_piped=True), name
