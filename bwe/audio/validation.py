"""Validation and error messages that both decoders share."""

import numpy as np

from bwe.audio.blocks import split_blocks
from bwe.errors import BweError

MAX_HOURS = 12
VALID_RATES = range(1000, 768_001)
_MAX_MAGNITUDE = 2.0**32  # Bounds valid samples, even in a float file at integer scale.


def create_truncation_error(name: str) -> BweError:
    return BweError(f"{name}: is truncated or corrupt; copy or export it again")


def create_codec_error(name: str, reason: str) -> BweError:
    return BweError(
        f"{name}: has an unsupported encoding ({reason}); convert it with "
        "`ffmpeg -i IN OUT.wav`, or export it as PCM WAV from the program that recorded it"
    )


def validate_rate_and_duration(frame_count: int, rate: int, name: str) -> None:
    if rate not in VALID_RATES:
        raise BweError(f"{name}: declares an invalid sampling rate of {rate} Hz; export it again")
    if frame_count > MAX_HOURS * 3600 * rate:
        raise BweError(f"{name}: is longer than the limit of {MAX_HOURS} hours; split it")


def require_finite(samples: np.ndarray, name: str) -> np.ndarray:
    if not all(abs(block).max(initial=0) < _MAX_MAGNITUDE for block in split_blocks(samples)):
        raise BweError(
            f"{name}: contains samples that are NaN, infinite or beyond ±{_MAX_MAGNITUDE:.2g}; "
            "export it again"
        )
    return samples
