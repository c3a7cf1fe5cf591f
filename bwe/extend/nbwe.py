"""N-BWE: harmonics from a non-linear function."""

from dataclasses import dataclass

import numpy as np

from bwe.audio import WIDEBAND_RATE, Audio
from bwe.audio.blocks import concatenate_blocks, split_blocks
from bwe.audio.signal import compute_active_level
from bwe.extend.base import Extender, high_pass
from bwe.util.options import validate_option

WORKING_LEVEL = 10 ** (-56 / 20)


@dataclass(frozen=True)
class Nbwe(Extender):
    """Computes sgn(u)·|u|^alpha·beta, limits it to ±`limit` and keeps 4–8 kHz.

    The function is level-dependent, so the active speech level is scaled to −56 dBFS before it,
    and restored afterwards.
    """

    alpha: float = 2
    beta: float = 100000
    limit: float = 0.000125

    context_seconds = None  # `high_band` splits the recording into blocks itself.

    def __post_init__(self) -> None:
        validate_option(0 < self.alpha <= 10, "alpha", "above 0 and at most 10")
        validate_option(0 < self.beta <= 1e20, "beta", "above 0 and at most 1e20")
        validate_option(0 < self.limit <= 1, "limit", "above 0 and at most 1")

    def high_band(self, narrow: np.ndarray, up: np.ndarray) -> np.ndarray:
        gain = WORKING_LEVEL / (compute_active_level(Audio(up, WIDEBAND_RATE)) or 1)
        max_input = (self.limit / self.beta) ** (1 / self.alpha)  # Clip first, against overflow.

        def apply_nonlinearity(u: np.ndarray) -> np.ndarray:
            magnitude = np.minimum(abs(u) * gain, max_input) ** self.alpha * (self.beta / gain)
            return np.copysign(magnitude, u)

        return high_pass(concatenate_blocks(map(apply_nonlinearity, split_blocks(up))))
