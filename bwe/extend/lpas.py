"""LPAS: linear-prediction analysis and synthesis (Bachhav, Todisco, Evans, ICASSP 2018)."""

from dataclasses import dataclass

import numpy as np

from bwe.audio.blocks import apply_in_blocks
from bwe.audio.linear_prediction import compute_frequency_response
from bwe.audio.spectra import compute_power
from bwe.extend.base import Extender
from bwe.extend.residual import LpAnalysis
from bwe.util.options import validate_option

FRAME_SIZE = 200  # 25 ms at 8 kHz
_BLOCK_SAMPLES, _MARGIN_SAMPLES = 400 * FRAME_SIZE, 2 * FRAME_SIZE


@dataclass(frozen=True)
class Lpas(Extender):
    """Runs the narrowband LP filter at twice the rate, on the zero-stuffed residual.

    That stretches the envelope, so its 2–4 kHz part shapes 4–8 kHz.
    """

    lpas_order: int = 16
    lpas_gain_db: float = -9

    context_seconds = None  # `high_band` splits the recording into blocks itself.

    def __post_init__(self) -> None:
        validate_option(1 <= self.lpas_order <= 50, "lpas_order", "from 1 to 50")
        validate_option(abs(self.lpas_gain_db) <= 100, "lpas_gain_db", "from -100 to 100")

    def high_band(self, narrow: np.ndarray, up: np.ndarray) -> np.ndarray:
        """Process blocks that fit the CPU cache. Their margins cover a frame and the filter."""
        return apply_in_blocks(
            self._synthesise_block, narrow, _MARGIN_SAMPLES, _BLOCK_SAMPLES, output_ratio=2
        )

    def _synthesise_block(self, narrowband: np.ndarray) -> np.ndarray:
        analysis = LpAnalysis(narrowband, FRAME_SIZE, self.lpas_order)
        inverse_response = compute_frequency_response(
            analysis.polynomials, 2 * analysis.fft_size, analysis.fft_size // 2
        )
        gain = 10 ** (self.lpas_gain_db / 20) / compute_power(inverse_response)
        return analysis.synthesise_high_band(inverse_response.conj() * gain)
