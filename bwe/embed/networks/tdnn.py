"""The x-vector network in PyTorch, for training and for differentiable inference."""

import math
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from bwe.embed.networks.xvector import (
    BATCH_NORM_EPSILON,
    FRAME_OFFSETS,
    VARIANCE_FLOOR,
    Layer,
    XVector,
)
from bwe.embed.settings import TdnnSettings
from bwe.training.device import select_device


def build_batch_norm(dim: int) -> nn.BatchNorm1d:
    """Return Kaldi's batch normalisation, which learns no scale or offset."""
    return nn.BatchNorm1d(dim, eps=BATCH_NORM_EPSILON, affine=False)


class TdnnLayer(nn.Module):
    """Affine, ReLU and batch normalisation of spliced frames."""

    def __init__(self, in_dim: int, out_dim: int, offsets: tuple[int, ...]) -> None:
        super().__init__()
        self.offsets = offsets
        self.affine = nn.Linear(in_dim * len(offsets), out_dim)
        self.norm = build_batch_norm(out_dim)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(self.affine(x).relu_())


class _FrozenLayer:
    def __init__(self, layer: Layer) -> None:
        self.offsets, self._has_relu = layer.offsets, layer.has_relu
        self._weight, self._bias, *self._norm = (
            torch.tensor(part, device=select_device())
            for part in (layer.weight, layer.bias, *(layer.norm or ()))
        )

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.linear(x, self._weight, self._bias)
        x = x.relu_() if self._has_relu else x
        return (x - self._norm[0]) / self._norm[1] if self._norm else x


def _run_frame_layers(
    layers: Sequence[TdnnLayer | _FrozenLayer], x: torch.Tensor, stride: int
) -> torch.Tensor:
    """Return every `stride`-th frame of the last layer, computing only the frames required.

    tdnn3 reads frames three apart, so a stride of 3 needs only a third of tdnn2's frames too.
    Neighbouring frames are highly correlated, so striding is a cheap way to speed up training.
    """
    strides = [stride]
    for layer in reversed(layers[1:]):
        strides.insert(0, math.gcd(strides[0], *(o - layer.offsets[0] for o in layer.offsets)))
    for layer, input_stride, output_stride in zip(layers, [1, *strides], strides, strict=False):
        starts = [(offset - min(layer.offsets)) // input_stride for offset in layer.offsets]
        taps = [
            x[:, start : start + x.shape[1] - max(starts) : output_stride // input_stride]
            for start in starts
        ]
        x = torch.cat(taps, dim=2) if len(taps) > 1 else taps[0]
        x = layer(x.flatten(0, 1)).unflatten(0, x.shape[:2])
    return x


def _pool_statistics(
    frames: torch.Tensor, variance_floor: float, frame_counts: torch.Tensor | None = None
) -> torch.Tensor:
    """Concatenate the mean and standard deviation over time, without padding frames.

    `frames` is (clips, frames, dim). `frame_counts`, if set, is each clip's unpadded length.
    """
    frames = frames.float()
    if frame_counts is None:
        mean, mean_square = frames.mean(1), (frames * frames).mean(1)
    else:
        is_valid = torch.arange(frames.shape[1], device=frames.device) < frame_counts[:, None]
        masked_frames = frames * is_valid[..., None]
        mean = masked_frames.sum(1) / frame_counts[:, None]
        mean_square = (masked_frames * masked_frames).sum(1) / frame_counts[:, None]
    variance = mean_square - mean * mean
    return torch.cat([mean, variance.clamp(min=variance_floor).sqrt()], dim=1)


class Tdnn(nn.Module):
    """Maps (clips, frames, features) to (clips, embedding): tdnn6's output before its ReLU."""

    def __init__(self, feature_dim: int, settings: TdnnSettings) -> None:
        super().__init__()
        dims = [feature_dim, *[settings.width] * 4, settings.pooled_width]
        self._layers = [
            TdnnLayer(dims[i], dims[i + 1], offsets) for i, offsets in enumerate(FRAME_OFFSETS)
        ]
        for layer_index, layer in enumerate(self._layers, 1):
            self.add_module(f"tdnn{layer_index}", layer)
        self.tdnn6 = nn.Linear(2 * settings.pooled_width, settings.embedding_dim)

    def forward(self, x: torch.Tensor, stride: int = 1) -> torch.Tensor:
        frames = _run_frame_layers(self._layers, x, stride)
        return self.tdnn6(_pool_statistics(frames, VARIANCE_FLOOR))


class TorchXVector(XVector):
    """An `XVector` that runs in PyTorch, on the GPU if there is one."""

    @classmethod
    def from_xvector(cls, network: XVector) -> TorchXVector:
        return cls(*(getattr(network, field.name) for field in fields(network)))

    @cached_property
    def _frozen_layers(self) -> tuple[list[_FrozenLayer], list[_FrozenLayer]]:
        return [*map(_FrozenLayer, self.frame_layers)], [*map(_FrozenLayer, self.segment_layers)]

    def compute_frame_outputs(self, x: torch.Tensor, stride: int = 1) -> torch.Tensor:
        return _run_frame_layers(self._frozen_layers[0], x, stride)

    def pool(self, frames: torch.Tensor, frame_counts: torch.Tensor | None = None) -> torch.Tensor:
        x = _pool_statistics(frames, self.variance_floor, frame_counts)
        for layer in self._frozen_layers[1]:
            x = layer(x)
        return x

    @torch.inference_mode()
    def embed_batch(self, clips: Sequence[np.ndarray]) -> np.ndarray:
        """Embed each clip as one chunk and return (clips, dim). Pooling excludes the padding."""
        x = nn.utils.rnn.pad_sequence(list(map(torch.tensor, clips)), batch_first=True)
        frames = self.compute_frame_outputs(x.to(select_device()))
        frame_counts = torch.tensor(list(map(len, clips))) - (x.shape[1] - frames.shape[1])
        return self.pool(frames, frame_counts.to(frames.device)).cpu().numpy()

    def embed_chunk(self, frames: np.ndarray) -> np.ndarray:
        return self.embed_batch([frames])[0]
