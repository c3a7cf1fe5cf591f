"""The layers of `neural`, restricted to ONNX operators.

ONNX has no complex numbers, so spectra are shaped (clips, frames, 2, bins): real and imaginary.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bwe.extend.neural.stft_parameters import FRAME_SIZE, HOP_SIZE, LOW_BIN_COUNT

_WINDOW_OVERLAP = 1.125  # The sum of three squared Hann windows.


class Convolution(nn.Linear):
    """A 1-D convolution over three frames, `dilation` apart, as one matrix product."""

    def __init__(self, in_dim: int, out_dim: int, dilation: int) -> None:
        super().__init__(3 * in_dim, out_dim)
        self.dilation = dilation

    def forward(self, x: Tensor) -> Tensor:
        padded = functional.pad(x, (0, 0, self.dilation, self.dilation))
        span = 2 * self.dilation
        return super().forward(torch.cat([padded[:, :-span], x, padded[:, span:]], 2))


def apply_layer_norm(x: Tensor) -> Tensor:
    """Normalise the last axis. Unlike `nn.LayerNorm`, this exports with a dynamic width."""
    return functional.layer_norm(x, x.shape[-1:])


def _build_fourier_basis(bin_count: int, device: torch.device) -> Tensor:
    """Return the Hann-windowed DFT basis, shaped (2, bin_count, FRAME_SIZE)."""
    sample_indices = torch.arange(FRAME_SIZE, device=device)
    phase_indices = sample_indices[:bin_count, None] * sample_indices % FRAME_SIZE
    angles = phase_indices.float() * (2 * torch.pi / FRAME_SIZE)
    return torch.stack([angles.cos(), -angles.sin()]) * (1 - angles[1].cos()) / 2


def compute_stft(waveforms: Tensor, bin_count: int = LOW_BIN_COUNT) -> Tensor:
    """Return the lowest `bin_count` STFT bins of (clips, samples) `waveforms`."""
    margin, clip_count = FRAME_SIZE - HOP_SIZE, waveforms.shape[0]
    padded = functional.pad(waveforms, (margin, margin + HOP_SIZE - 1))
    hops = padded[:, : padded.shape[1] // HOP_SIZE * HOP_SIZE].reshape(clip_count, -1, HOP_SIZE)
    frames = torch.cat([hops[:, :-2], hops[:, 1:-1], hops[:, 2:]], dim=2)
    basis = _build_fourier_basis(bin_count, waveforms.device).reshape(-1, FRAME_SIZE)
    return functional.linear(frames, basis).reshape(clip_count, -1, 2, bin_count)


def compute_istft(spectra: Tensor, bin_count: int) -> Tensor:
    """Invert `compute_stft`. The length of the result is a multiple of `HOP_SIZE`."""
    bin_indices = torch.arange(bin_count, device=spectra.device)[:, None]
    bin_weights = 1 + (bin_indices % (FRAME_SIZE // 2) > 0).float()  # 2 adds the conjugate bin.
    basis = _build_fourier_basis(bin_count, spectra.device) * bin_weights
    basis = basis.reshape(-1, FRAME_SIZE) / (FRAME_SIZE * _WINDOW_OVERLAP)
    first_hops, middle_hops, last_hops = (spectra.flatten(2) @ basis).split([HOP_SIZE] * 3, dim=2)
    return (first_hops[:, 2:] + middle_hops[:, 1:-1] + last_hops[:, :-2]).flatten(1)


def compute_bin_power(spectra: Tensor) -> Tensor:
    """Return the power of each bin, shaped (clips, frames, 1, bins)."""
    squares = spectra * spectra  # `square` exports as Pow, which is slower.
    return squares[:, :, :1] + squares[:, :, 1:]


def compute_log_power(spectra: Tensor, level: Tensor) -> Tensor:
    """Return log powers relative to `level`, scaled to about ±1, as (clips, frames, bins)."""
    return ((compute_bin_power(spectra) / level.square() + 1e-7).log() / 4 + 1).flatten(2)
