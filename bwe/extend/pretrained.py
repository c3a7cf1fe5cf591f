"""The bundled weights, and their training speakers, which must be excluded from trials."""

import re
from functools import cache
from pathlib import Path

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"


@cache
def read_training_speakers() -> frozenset[str]:
    """Return the speaker ids. Prefixes: `ls` is LibriSpeech, `so` speechocean762 and `an` AN4."""
    return frozenset((WEIGHTS_DIRECTORY / "training_speakers.txt").read_text("utf-8").split())


def is_training_speaker(clip_path: str) -> bool:
    """Check `clip_path`: ls103/1240/a.flac, or LibriSpeech's 103/1240/103-1240-0000.flac."""
    match = re.fullmatch(r"(\d+)/(\d+)/\1-\2-\d{4}\.\w+", clip_path)
    speaker = f"ls{match[1]}" if match else clip_path.partition("/")[0]
    return speaker in read_training_speakers()
