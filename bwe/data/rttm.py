"""Reading speaker turns from an RTTM file."""

import math
from pathlib import Path
from typing import NamedTuple

from bwe.errors import BweError
from bwe.util.files import read_numbered_lines

_LINE_FORMAT = "SPEAKER <recording> <channel> <start> <duration> <NA> <NA> <speaker> <NA> <NA>"
_OTHER_TYPES = ("SPKR-INFO", "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-")


class RttmTurn(NamedTuple):
    """`start` and `end` are in seconds."""

    speaker: str
    audio_channel: int
    start: float
    end: float


def read_rttm(path: Path) -> dict[str, list[RttmTurn]]:
    """Return the turns of each recording id. Comments and other record types are skipped."""
    turns: dict[str, list[RttmTurn]] = {}
    for line_number, line in read_numbered_lines(path):
        if line.startswith((";", "#", *_OTHER_TYPES)):
            continue
        fields = line.split()
        try:
            record_type, recording, audio_channel, start, duration, _, _, speaker = fields[:8]
            turn = RttmTurn(
                speaker, int(audio_channel), float(start), float(start) + float(duration)
            )
            if (
                record_type != "SPEAKER"
                or len(fields) > 10
                or not 0 <= turn.start <= turn.end < math.inf
            ):
                raise ValueError
        except ValueError:
            raise BweError(
                f"{path}:{line_number}: cannot read {line[:80]!r}; write '{_LINE_FORMAT}', "
                "with times in seconds and no spaces in names"
            ) from None
        turns.setdefault(recording, []).append(turn)
    if not turns:
        raise BweError(f"{path}: has no turns; write each as '{_LINE_FORMAT}'")
    return turns
