"""The part of `neural` that restores both edges of the low band, which a telephone channel cuts."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bwe.extend.neural.layers import (
    Convolution,
    apply_layer_norm,
    compute_bin_power,
    compute_istft,
    compute_log_power,
    compute_stft,
)
from bwe.extend.neural.stft_parameters import LOW_BIN_COUNT

PITCH_BIN_COUNT = 15  # 0–500 Hz
_UPPER_EDGE_BINS = slice(93, LOW_BIN_COUNT)  # 3100–4000 Hz
_EDGE_BIN_COUNT = PITCH_BIN_COUNT + LOW_BIN_COUNT - _UPPER_EDGE_BINS.start
_HARMONIC_BINS = slice(6, 48)  # 200–1600 Hz, where harmonics are still resolved after a codec.
_SAMPLES_PER_MS = 16


def regenerate_pitch_harmonics(spectra: Tensor) -> Tensor:
    """Return the lowest `PITCH_BIN_COUNT` bins, regenerated from the higher harmonics of `spectra`.

    Adjacent harmonics beat at the pitch frequency, and rectification turns that beat into a tone.
    The magnitudes are compressed first, so that one harmonic at a formant does not dominate.
    """
    band = spectra[..., _HARMONIC_BINS]
    powers = compute_bin_power(band) + 1e-20
    compressed = band * (powers.mean(3, keepdim=True) / powers).sqrt().sqrt()
    padded = functional.pad(compressed, (_HARMONIC_BINS.start, 0))
    rectified = compute_istft(padded, _HARMONIC_BINS.stop).abs()
    # The difference removes the mean, which would leak into the bins of a low pitch.
    delayed = functional.pad(rectified, (_SAMPLES_PER_MS, 0))[:, :-_SAMPLES_PER_MS]
    return compute_stft(rectified - delayed, PITCH_BIN_COUNT)


def _select_edge_bins(spectra: Tensor) -> Tensor:
    return torch.cat([spectra[..., :PITCH_BIN_COUNT], spectra[..., _UPPER_EDGE_BINS]], dim=3)


class LowBandNetwork(nn.Module):
    """Predicts gains for three excitations: the input, flat noise and regenerated pitch harmonics.

    Bins between the edges are unchanged, since gains there degrade embeddings for unseen codecs.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = Convolution(LOW_BIN_COUNT + PITCH_BIN_COUNT, width, 1)
        self.context = nn.Linear(width, width)
        self.blocks = nn.ModuleList(Convolution(width, width, dilation) for dilation in (1, 2))
        self.last = nn.Linear(width, 2 * _EDGE_BIN_COUNT + PITCH_BIN_COUNT)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    def forward(self, spectra: Tensor, level: Tensor, context: Tensor, noise: Tensor) -> Tensor:
        """Return the residual for `spectra`. `context` is the high band's last hidden layer."""
        harmonics = regenerate_pitch_harmonics(spectra)
        x = self.first(compute_log_power(torch.cat([spectra, harmonics], dim=3), level))
        x = x + self.context(context)
        for block in self.blocks:
            x = x + block(functional.gelu(apply_layer_norm(x)))
        gains = self.last(apply_layer_norm(x)).clamp(max=8)[:, :, None]
        input_gain, noise_gain, pitch_gain = gains.split(
            [_EDGE_BIN_COUNT] * 2 + [PITCH_BIN_COUNT], dim=3
        )
        residual = _select_edge_bins(spectra) * ((input_gain / 4).exp() - 1)
        residual = residual + _select_edge_bins(noise) * (noise_gain - 5).exp()
        lower_edge = residual[..., :PITCH_BIN_COUNT] + harmonics * (pitch_gain - 2).exp()
        padded = functional.pad(lower_edge, (0, _UPPER_EDGE_BINS.start - PITCH_BIN_COUNT))
        return torch.cat([padded, residual[..., PITCH_BIN_COUNT:]], dim=3)
