"""The VoiceID mask (Shon, Tang and Glass, 2019) and its baseline, a denoising autoencoder.

Both modify the power-law-compressed magnitude spectrogram, and keep the noisy phase.
"""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from bwe.audio.blocks import apply_in_blocks
from bwe.audio.signal import compute_mean_power
from bwe.features.differentiable import split_frames
from bwe.training.device import select_device
from bwe.training.loop import load_arrays, to_arrays
from bwe.training.precision import use_mixed_precision
from bwe.training.weights import cache_by_file, load_weights, save_weights

FRAME_SIZE, HOP_SIZE, BIN_COUNT = 512, 128, 256  # The bin at 8 kHz is dropped.
EXPONENT = 0.3
_HOPS_PER_FRAME = FRAME_SIZE // HOP_SIZE
_WINDOW_OVERLAP = 3 / 8 * _HOPS_PER_FRAME  # The sum of the overlapping squared Hann windows.
_BIN_GROUP_SIZE = 4  # The frequency stride of the mask's first layer.
_DILATIONS = ((1, 1), (2, 2), (4, 4), (8, 8), (16, 1), (1, 16), (2, 2), (1, 1))  # time, frequency
# The receptive field of these TDNN layers is 25 frames.
_TDNN_CONTEXTS = ((5, 1), (3, 2), (3, 3), (3, 5), (1, 1), (1, 1), (1, 1))  # (kernel size, dilation)
_BLOCK_SAMPLES, _MARGIN_SAMPLES = 2000 * HOP_SIZE, 50 * HOP_SIZE


def compute_stft(waveforms: torch.Tensor) -> torch.Tensor:
    """Return the complex STFT, shaped (clips, frames, bins), of (clips, samples) `waveforms`."""
    margin = FRAME_SIZE - HOP_SIZE
    padded = functional.pad(waveforms, (margin, margin + -waveforms.shape[1] % HOP_SIZE))
    frames = split_frames(padded, FRAME_SIZE, HOP_SIZE) * _create_window(waveforms)
    return torch.fft.rfft(frames)[..., :BIN_COUNT]


def _create_window(reference: torch.Tensor) -> torch.Tensor:
    return torch.hann_window(FRAME_SIZE, device=reference.device)


def compute_compressed_magnitudes(waveforms: torch.Tensor, level: torch.Tensor) -> torch.Tensor:
    """Return the network input: STFT magnitudes relative to the RMS `level`, to the `EXPONENT`.

    `level` is shaped (clips, 1), and the result (clips, frames, bins).
    """
    return (compute_stft(waveforms).abs() / (10 * level[..., None]) + 1e-5) ** EXPONENT


def compute_rms(waveforms: torch.Tensor) -> torch.Tensor:
    """Return the RMS of each waveform, shaped (clips, 1)."""
    return waveforms.square().mean(1, keepdim=True).sqrt() + 1e-9


class Enhancer(nn.Module):
    """Maps (clips, samples) waveforms to enhanced ones. Subclasses define `denoise_magnitudes`."""

    model_type: str

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def denoise_magnitudes(self, x: torch.Tensor) -> torch.Tensor:
        """Map noisy compressed magnitudes `x`, shaped (clips, frames, bins), to clean estimates."""
        raise NotImplementedError

    def estimate_magnitudes(self, x: torch.Tensor) -> torch.Tensor:
        """Return `denoise_magnitudes(x)`, in mixed precision if gradients are enabled."""
        with use_mixed_precision(x.device) if torch.is_grad_enabled() else nullcontext():
            return self.denoise_magnitudes(x)

    def forward(self, waveforms: torch.Tensor, level: torch.Tensor | None = None) -> torch.Tensor:
        level = compute_rms(waveforms) if level is None else level
        x = compute_compressed_magnitudes(waveforms, level)
        gains = (self.estimate_magnitudes(x).clamp(min=1e-3) / x) ** (1 / EXPONENT)
        window = _create_window(waveforms) / _WINDOW_OVERLAP
        frames = torch.fft.irfft(compute_stft(waveforms) * gains, FRAME_SIZE) * window
        margin = _HOPS_PER_FRAME - 1
        hops = [
            hop[:, margin - index : frames.shape[1] - index]
            for index, hop in enumerate(frames.chunk(_HOPS_PER_FRAME, dim=2))
        ]
        return torch.stack(hops).sum(0).flatten(1)[:, : waveforms.shape[1]]

    @torch.inference_mode()
    def enhance_samples(self, samples: np.ndarray) -> np.ndarray:
        """Enhance 16 kHz `samples` of any length, in blocks whose overlap covers the context."""
        reference = next(self.parameters())
        level = reference.new_tensor([[compute_mean_power(samples) ** 0.5 + 1e-9]])
        return apply_in_blocks(
            lambda block: self(reference.new_tensor(block)[None], level)[0].cpu().numpy(),
            samples,
            _MARGIN_SAMPLES,
            _BLOCK_SAMPLES,
        )

    def save(self, path: Path) -> None:
        save_weights(path, self.model_type, to_arrays(self), {"width": self.width})


class Mask(Enhancer):
    """Ten 2-D convolutions, dilated in time and frequency, that end in a sigmoid."""

    model_type = "mask"

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.first = nn.Conv2d(
            2, width, (3, 2 * _BIN_GROUP_SIZE), (1, _BIN_GROUP_SIZE), (1, _BIN_GROUP_SIZE // 2)
        )
        self.place = nn.Parameter(torch.zeros(width, 1, BIN_COUNT // _BIN_GROUP_SIZE))
        self.layers = nn.ModuleList(nn.Conv2d(width, width, 3, 1, d, d) for d in _DILATIONS)
        self.last = nn.Conv2d(width, _BIN_GROUP_SIZE, 1)
        nn.init.zeros_(self.last.weight)
        self.to(memory_format=torch.channels_last)

    def denoise_magnitudes(self, x: torch.Tensor) -> torch.Tensor:
        features = torch.stack([2 * x - 1, x.log()], dim=3).permute(0, 3, 1, 2)
        h = self.first(features)
        h = h + self.place.to(h.dtype)
        for layer in self.layers:
            h = h + layer(h.relu())
        return x * (self.last(h).permute(0, 2, 3, 1).flatten(2).float() + 2).sigmoid()


class Dae(Enhancer):
    """A denoising autoencoder: eight TDNN layers that predict a residual for the magnitudes."""

    model_type = "dae"

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.layers = nn.ModuleList(
            nn.Conv1d(
                width if index else BIN_COUNT, width, kernel_size, padding="same", dilation=dilation
            )
            for index, (kernel_size, dilation) in enumerate(_TDNN_CONTEXTS)
        )
        self.last = nn.Linear(width, BIN_COUNT)
        nn.init.zeros_(self.last.weight)

    def denoise_magnitudes(self, x: torch.Tensor) -> torch.Tensor:
        h = self.layers[0](2 * x.mT - 1)
        for layer in self.layers[1:]:
            h = h + layer(h.relu())
        return x + self.last(h.mT)


@cache_by_file
def load_enhancer(path: Path) -> Enhancer:
    """Load a file written by `Enhancer.save`. The result is cached, and must not be modified."""
    arrays, metadata = load_weights(path, Mask.model_type, Dae.model_type)
    network = (Mask if metadata["kind"] == Mask.model_type else Dae)(metadata["width"])
    load_arrays(network, arrays)
    return network.to(select_device()).eval()
