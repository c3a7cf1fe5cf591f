"""SHIFT: a copy of the low band, shifted up by 4 kHz."""

from dataclasses import dataclass

import numpy as np

from bwe.extend.base import Extender, high_pass
from bwe.util.options import validate_option


@dataclass(frozen=True)
class Shift(Extender):
    """Modulates by a 4 kHz carrier and keeps the upper sideband, at `shift_gain_db`."""

    shift_gain_db: float = -16

    def __post_init__(self) -> None:
        validate_option(abs(self.shift_gain_db) <= 100, "shift_gain_db", "from -100 to 100")

    def high_band(self, narrow: np.ndarray, up: np.ndarray) -> np.ndarray:
        amplitude = 2 * 10 ** (self.shift_gain_db / 20)  # Each sideband gets half.
        modulated = np.zeros_like(up)  # cos(πn/2) is 1, 0, −1, 0.
        modulated[::4], modulated[2::4] = amplitude * up[::4], -amplitude * up[2::4]
        return high_pass(modulated)
