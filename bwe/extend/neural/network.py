"""The network of `neural`, which predicts excitation gains from the low band's spectra."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

from bwe.extend.neural.layers import (
    Convolution,
    apply_layer_norm,
    compute_bin_power,
    compute_istft,
    compute_log_power,
    compute_stft,
)
from bwe.extend.neural.low_band import LowBandNetwork
from bwe.extend.neural.runtime import GRAPH_KEY, get_graph_path
from bwe.extend.neural.stft_parameters import (
    FIRST_HIGH_BIN,
    FRAME_SIZE,
    HIGH_BIN_COUNT,
    HOP_SIZE,
    LOW_BIN_COUNT,
)
from bwe.training.loop import load_arrays, to_arrays
from bwe.training.weights import load_weights, save_weights, translate_load_errors

# 69 bins: a shift by a multiple of 3 keeps frames in phase.
_COPIED_BINS = slice(36, FIRST_HIGH_BIN)
_KNOT_COUNT, _EDGE_KNOT_COUNT = 28, 6
_NOISE_FRAMES = 200
_FORMAT_VERSION = 2  # Version 1 has no low band and no graph.


def _build_interpolation_matrix(knot_count: int, bin_count: int) -> torch.Tensor:
    """Return the linear interpolation matrix, shaped (knot_count, bin_count)."""
    bin_positions = torch.linspace(0, knot_count - 1, bin_count)
    return (1 - (bin_positions - torch.arange(knot_count)[:, None]).abs()).clamp(min=0)


def _generate_flat_noise() -> torch.Tensor:
    """Return the spectra of a loop of noise whose short-time magnitudes are nearly constant.

    Gaussian noise would add random magnitude fluctuations to each band. With flat noise, only the
    predicted gains make the high band vary.
    """
    window, length = torch.hann_window(FRAME_SIZE), _NOISE_FRAMES * HOP_SIZE
    noise = torch.randn(length + 2 * FRAME_SIZE)
    for _ in range(60):
        spectra = torch.stft(noise, FRAME_SIZE, HOP_SIZE // 4, window=window, return_complex=True)
        phases = spectra.sgn()
        noise = torch.istft(phases, FRAME_SIZE, HOP_SIZE // 4, window=window, length=len(noise))
    spectra = torch.stft(noise, FRAME_SIZE, HOP_SIZE, window=window, return_complex=True)
    return torch.view_as_real(spectra.T[3 : 3 + _NOISE_FRAMES, FIRST_HIGH_BIN:].contiguous())


class ExtenderNetwork(nn.Module):
    """Maps upsampled waveforms, shaped (clips, samples), to extended ones.

    The high band's excitations are flat noise; the phases of 1.2–3.5 kHz, copied upward, which
    keep the pitch pulses; and the input itself from 3.5 to 4 kHz, which undoes a resampler's
    roll-off. Without `has_low_band`, nothing is added below 3.5 kHz.
    """

    noise: torch.Tensor
    correction: torch.Tensor
    spread: torch.Tensor
    edge_spread: torch.Tensor

    def __init__(self, width: int, has_low_band: bool = True) -> None:
        super().__init__()
        self.first = Convolution(LOW_BIN_COUNT, width, 1)
        self.channel = nn.Linear(LOW_BIN_COUNT, width)
        self.blocks = nn.ModuleList(
            Convolution(width, width, dilation) for dilation in (1, 2, 4, 8, 1)
        )
        self.voice = nn.Sequential(
            nn.Linear(2 * width, width), nn.GELU(), nn.Linear(width, 2 * width)
        )
        self.last = nn.Linear(width, 2 * _KNOT_COUNT + _EDGE_KNOT_COUNT)
        nn.init.zeros_(self.last.weight)
        self.low_band = LowBandNetwork(width) if has_low_band else None
        self.register_buffer("noise", torch.zeros(_NOISE_FRAMES, HIGH_BIN_COUNT, 2))
        self.register_buffer("correction", torch.ones(HIGH_BIN_COUNT))
        spread = _build_interpolation_matrix(_KNOT_COUNT, HIGH_BIN_COUNT)
        edge_spread = _build_interpolation_matrix(_EDGE_KNOT_COUNT, LOW_BIN_COUNT - FIRST_HIGH_BIN)
        self.register_buffer("spread", spread, persistent=False)
        self.register_buffer("edge_spread", edge_spread, persistent=False)

    @classmethod
    def from_random_weights(cls, width: int) -> ExtenderNetwork:
        network = cls(width)
        network.noise.copy_(_generate_flat_noise())
        return network

    def copy_with_low_band(self) -> ExtenderNetwork:
        """Return a copy. A missing low-band network is initialised to a near-zero output."""
        network = ExtenderNetwork(self.last.in_features)
        network.load_state_dict(self.state_dict(), strict=False)
        return network

    def _compute_hidden(self, log_powers: torch.Tensor) -> torch.Tensor:
        mean = log_powers.mean(1, keepdim=True)
        x = self.first(log_powers - mean) + self.channel(mean)
        for block_index, block in enumerate(self.blocks):
            if block_index == 3:  # Clip-level speaker statistics condition the later blocks.
                h = functional.relu(apply_layer_norm(x))
                moments = torch.cat([h.mean(1), (h.square().mean(1) + 1e-4).sqrt()], dim=1)
                scale, offset = self.voice(moments).unflatten(1, (2, 1, -1)).unbind(1)
                x = torch.addcmul(offset, x, 1 + scale)
            x = x + block(functional.gelu(apply_layer_norm(x)))
        return apply_layer_norm(x)

    def _compute_residual_spectra(self, spectra: torch.Tensor, first_frame: int) -> torch.Tensor:
        """Return the spectra to add to the input. They are proportional to the input level."""
        energy = compute_bin_power(spectra[..., 9:102]).mean(3, keepdim=True)  # 300–3400 Hz
        level = energy.sqrt().mean(1, keepdim=True) + 1e-12
        hidden = self._compute_hidden(compute_log_power(spectra, level))
        gains = self.last(hidden).clamp(max=8)[:, :, None]
        noise_gain, copy_gain, edge_gain = gains.split(
            [_KNOT_COUNT, _KNOT_COUNT, _EDGE_KNOT_COUNT], dim=3
        )
        scale = 0.05 * level * (energy > 0)  # Digital silence stays silent.
        frame_indices = first_frame + torch.arange(spectra.shape[1], device=spectra.device)
        noise = self.noise.transpose(1, 2)[frame_indices % _NOISE_FRAMES] * scale
        source_band = spectra[..., _COPIED_BINS]
        phases = source_band / (compute_bin_power(source_band) + 1e-30).sqrt()
        copied = torch.cat([phases, phases], dim=3)[..., :HIGH_BIN_COUNT] * scale
        high_band = (
            noise * (noise_gain @ self.spread).exp() + copied * (copy_gain @ self.spread).exp()
        )
        edge = spectra[..., FIRST_HIGH_BIN:] * (edge_gain @ self.edge_spread - 2).exp()
        high_band_padding = (0, FIRST_HIGH_BIN + HIGH_BIN_COUNT - LOW_BIN_COUNT)
        high_band = high_band * self.correction + functional.pad(edge, high_band_padding)
        residual = functional.pad(high_band, (FIRST_HIGH_BIN, 0))
        if self.low_band:
            low_band = self.low_band(spectra, level, hidden, noise)
            residual = residual + functional.pad(low_band, high_band_padding)
        return residual

    def forward(self, waveforms: torch.Tensor, first_frame: int = 0) -> torch.Tensor:
        spectra = self._compute_residual_spectra(compute_stft(waveforms), first_frame)
        residual = compute_istft(spectra, FIRST_HIGH_BIN + HIGH_BIN_COUNT)
        return waveforms + residual[:, : waveforms.shape[1]]

    @torch.inference_mode()
    def extend_block(self, block: np.ndarray, first_frame: int) -> np.ndarray:
        return self(self.correction.new_tensor(block)[None], first_frame)[0].cpu().numpy()

    def to_onnx(self, *, standalone: bool) -> bytes:
        """Unless `standalone`, the graph takes `first_frame` and the weights as inputs too."""
        arrays = to_arrays(self)
        model = onnx.load(get_graph_path(arrays))
        if standalone:
            del model.graph.input[1:]
            for name, array in (arrays | {"first_frame": np.array(0)}).items():
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return model.SerializeToString()

    def save(self, path: Path, metadata: dict[str, Any]) -> None:
        graph = np.frombuffer(self.to_onnx(standalone=False), np.uint8)
        arrays = to_arrays(self) | {GRAPH_KEY: graph}
        metadata = metadata | {"width": self.last.in_features}
        save_weights(path, "neural", arrays, metadata, _FORMAT_VERSION)


def load_network(path: Path) -> ExtenderNetwork:
    """Load a file written by `ExtenderNetwork.save`."""
    arrays, metadata = load_weights(path, "neural")
    arrays.pop(GRAPH_KEY, None)
    with translate_load_errors(path):
        network = ExtenderNetwork(metadata["width"], has_low_band="low_band.last.weight" in arrays)
        load_arrays(network, arrays)
    return network.eval()
