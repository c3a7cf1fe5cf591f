"""A trained `cvae` model: the reducer's encoder, and regression through a joint GMM."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from bwe.audio import NARROWBAND_RATE, Audio
from bwe.audio.blocks import apply_in_blocks, split_blocks
from bwe.audio.linear_prediction import compute_envelopes, fit_high_band_lpc
from bwe.audio.signal import compute_active_level
from bwe.audio.spectra import split_frames
from bwe.extend.cvae.settings import CvaeSettings
from bwe.extend.residual import LpAnalysis
from bwe.training.weights import cache_by_file, load_weights, save_weights
from bwe.util.options import from_args, to_args

CONTEXT_FRAMES = 2
_BLOCK_SAMPLES, _MARGIN_SAMPLES = 30 * NARROWBAND_RATE, 800
_BIN_COUNT = 116  # Up to 3.6 kHz: higher bins depend on the resampler.
type Encoder = list[np.ndarray]
"""Affine layers, shaped (inputs + 1, outputs) with the bias last, with ReLUs between them."""


class LowBandFeatures:
    """8 kHz audio in 20 ms frames, with `spectra` as log powers relative to the speech level."""

    def __init__(self, narrowband: np.ndarray, level: float | None = None) -> None:
        """`level` is the active level of the whole recording, if `narrowband` is one block."""
        level = compute_active_level(Audio(narrowband, NARROWBAND_RATE)) if level is None else level
        self.analysis = LpAnalysis(narrowband, frame_size=160, order=10)
        self.reference_power = 80 * level**2 + 1e-30
        relative_power = self.analysis.power[:, :_BIN_COUNT] / self.reference_power
        self.spectra = np.log(relative_power + 1e-6) / 4 + 1

    def compute_targets(self, wideband: np.ndarray) -> np.ndarray:
        """Return the relative high-band log energy and LP coefficients of `wideband`, per frame."""
        polynomials, power = fit_high_band_lpc(wideband)
        return np.column_stack([np.log(power / self.reference_power), polynomials[:, 1:]])


def build_context_indices(frame_count: int) -> np.ndarray:
    """Return the frame indices in each frame's context, shaped (frames, 2 * CONTEXT_FRAMES + 1)."""
    padded_indices = np.pad(np.arange(frame_count), CONTEXT_FRAMES, "edge")
    return split_frames(padded_indices, 2 * CONTEXT_FRAMES + 1, 1)


def encode_spectra(encoder: Encoder, spectra: np.ndarray, mvn: bool) -> np.ndarray:
    """Encode one clip's (frames, bins) `spectra`, and return an array shaped (frames, dim).

    `mvn` normalises the mean and variance of the result over the clip.
    """
    x = spectra[build_context_indices(len(spectra))].reshape(len(spectra), -1)
    for layer_index, layer in enumerate(encoder):
        x = (np.maximum(x, 0) if layer_index else x) @ layer[:-1] + layer[-1]
    return _apply_mvn(x, _compute_moments(x)) if mvn else x


def _compute_moments(reduced: np.ndarray) -> np.ndarray:
    return np.stack([reduced.mean(axis=0), reduced.std(axis=0) + 1e-3])


def _apply_mvn(reduced: np.ndarray, moments: np.ndarray) -> np.ndarray:
    return (reduced - moments[0]) / moments[1]


@dataclass(frozen=True)
class CvaeModel:
    """An encoder, and a joint GMM over its output and `LowBandFeatures.compute_targets`."""

    settings: CvaeSettings
    encoder: Encoder
    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    @cached_property
    def _regression_factors(self) -> tuple[np.ndarray, np.ndarray]:
        """Each component's input whitening, and its regression from whitened input to targets."""
        dim, cholesky = self.settings.dim, np.linalg.cholesky(self.covariances)
        return np.linalg.inv(cholesky[:, :dim, :dim]).mT, cholesky[:, dim:, :dim].mT

    def regress_targets(self, x: np.ndarray) -> np.ndarray:
        """Return the conditional mean of the targets for each row of `x`, shaped (frames, dim)."""
        dim, (whitening, regression) = self.settings.dim, self._regression_factors
        whitened = (x - self.means[:, None, :dim]) @ whitening  # (components, frames, dim)
        log_prior = np.log(self.weights) + np.log(np.diagonal(whitening, 0, 1, 2)).sum(axis=1)
        log_joint = log_prior[:, None] - np.vecdot(whitened, whitened) / 2
        posterior = np.exp(log_joint - log_joint.max(axis=0))
        conditional_means = self.means[:, None, dim:] + whitened @ regression
        return np.einsum("kf,kfd->fd", posterior / posterior.sum(axis=0), conditional_means)

    def predict_targets(
        self, low_band: LowBandFeatures, moments: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each frame's targets. `moments` are the whole recording's, for `settings.mvn`."""
        mvn = self.settings.mvn and moments is None
        reduced = encode_spectra(self.encoder, low_band.spectra, mvn)
        reduced = reduced if moments is None else _apply_mvn(reduced, moments)
        return np.vstack([self.regress_targets(x) for x in split_blocks(reduced, 2048)])

    def synthesise_high_band(self, narrowband: np.ndarray) -> np.ndarray:
        """Return the 16 kHz high band for the 8 kHz samples `narrowband`."""
        level, moments = compute_active_level(Audio(narrowband, NARROWBAND_RATE)), None
        if self.settings.mvn:
            block_spectra = (
                LowBandFeatures(block, level).spectra
                for block in split_blocks(narrowband, _BLOCK_SAMPLES)
            )
            reduced = [encode_spectra(self.encoder, spectra, False) for spectra in block_spectra]
            moments = _compute_moments(np.vstack(reduced))
        return apply_in_blocks(
            lambda block: self._synthesise_block(LowBandFeatures(block, level), moments),
            narrowband,
            _MARGIN_SAMPLES,
            _BLOCK_SAMPLES,
            output_ratio=2,
        )

    def _synthesise_block(
        self, low_band: LowBandFeatures, moments: np.ndarray | None
    ) -> np.ndarray:
        targets = self.predict_targets(low_band, moments).astype(np.float32)
        power = np.exp(np.minimum(targets[:, 0], 6)) * low_band.reference_power
        targets[:, 0] = 1  # The rest of the row is A(z).
        # The residual has `residual_power` in each bin, and upsampling doubles its amplitude.
        power_envelopes = compute_envelopes(targets, power / (4 * low_band.analysis.residual_power))
        return low_band.analysis.synthesise_high_band(np.sqrt(power_envelopes))

    def save(self, path: Path) -> None:
        arrays = {name: getattr(self, name) for name in ("weights", "means", "covariances")}
        arrays |= {f"layer{layer_index}": layer for layer_index, layer in enumerate(self.encoder)}
        save_weights(path, "cvae", arrays, {"settings": to_args(self.settings)})


@cache_by_file
def load_model(path: Path) -> CvaeModel:
    """Load a file written by `CvaeModel.save`."""
    arrays, metadata = load_weights(path, "cvae")
    encoder = [arrays.pop(name) for name in sorted(arrays) if name.startswith("layer")]
    return CvaeModel(from_args(CvaeSettings, metadata["settings"], str(path)), encoder, **arrays)
