"""AMR-NB at 7.4 kbit/s with discontinuous transmission, through SoX or FFmpeg."""

import os
import shutil
import subprocess
from functools import cache

import numpy as np

from bwe.audio import Audio
from bwe.audio.signal import FULL_SCALE
from bwe.errors import BweError

_DELAY_SAMPLES, _FRAME_SAMPLES = 40, 160
_SOX_PCM = "-t raw -r 8000 -e signed -b 16 -c 1 -"
_FFMPEG_PCM = "-f s16le -ar 8000 -ac 1"
_PROGRAMS = {
    "sox": (f"-D {_SOX_PCM} -C 4 -t amr-nb -", f"-D -t amr-nb - {_SOX_PCM}"),
    "ffmpeg": (
        f"-v error {_FFMPEG_PCM} -i - -c:a libopencore_amrnb -b:a 7400 -dtx 1 -f amr -",
        f"-v error -f amr -c:a libopencore_amrnb -i - {_FFMPEG_PCM} -",
    ),
}
"""Each program's arguments for encoding and for decoding."""


def _run_round_trip(program: str, pcm: bytes) -> bytes:
    for arguments in _PROGRAMS[os.path.basename(program)]:  # noqa: PTH119
        command = [program, *arguments.split()]
        pcm = subprocess.run(command, input=pcm, capture_output=True, check=True).stdout
    return pcm


@cache
def find_amr_encoder() -> str:
    """Return the first program on PATH that encodes AMR-NB. Many builds lack the codec."""
    programs = (
        shutil.which(name, path=directory) for name in _PROGRAMS for directory in os.get_exec_path()
    )
    for program in filter(None, programs):
        try:
            if _run_round_trip(program, bytes(20 * _FRAME_SAMPLES)):
                return program
        except subprocess.CalledProcessError:
            continue
    raise BweError(
        "the channel amr needs a SoX or FFmpeg on PATH that encodes AMR-NB; "
        "install one (Debian and Ubuntu: apt install sox)"
    )


def transcode_amr(audio: Audio) -> np.ndarray:
    pcm = np.pad(audio.to_pcm16(), (0, 2 * _FRAME_SAMPLES)).tobytes()
    try:
        decoded = np.frombuffer(_run_round_trip(find_amr_encoder(), pcm), np.int16)
    except subprocess.CalledProcessError as error:
        raise BweError(
            f"{find_amr_encoder()}: failed to transcode AMR-NB ({error}); reinstall it"
        ) from None
    return decoded[_DELAY_SAMPLES:] / np.float32(FULL_SCALE)
