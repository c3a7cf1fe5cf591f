"""A trained x-vector network as NumPy arrays, and its forward pass.

It avoids PyTorch, whose import takes as long as embedding six minutes of speech here.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import as_strided

from bwe.audio.blocks import split_blocks

FRAME_OFFSETS = ((-2, -1, 0, 1, 2), (-2, 0, 2), (-3, 0, 3), (0,), (0,))
"""The input frame offsets of tdnn1 to tdnn5, in the network of Snyder et al. (ICASSP 2018)."""
BATCH_NORM_EPSILON = 1e-3
VARIANCE_FLOOR = 1e-10
MIN_CHUNK_FRAMES, MAX_CHUNK_FRAMES = 25, 10000  # As in Kaldi's recipe.
_MAX_BLOCK_FRAMES = 1000  # Small enough for a block to fit in the CPU cache.

# Toom–Cook filtering: four outputs of a three-tap filter from six products instead of twelve.
_INTERPOLATION_POINTS = np.array([0, 1, -1, 2, -0.5])


def _build_evaluation_matrix(coefficient_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at the interpolation points and at infinity."""
    powers = np.vander(_INTERPOLATION_POINTS, coefficient_count, increasing=True)
    return np.vstack([powers, np.eye(coefficient_count)[-1]])


_FILTER_TRANSFORM = _build_evaluation_matrix(3).astype(np.float32)
_INPUT_TRANSFORM = np.linalg.inv(_build_evaluation_matrix(6)).T.astype(np.float32, order="C")
_OUTPUT_TRANSFORM = _build_evaluation_matrix(4).T.astype(np.float32, order="C")


@dataclass(frozen=True)
class Layer:
    """An affine map of the frames at `offsets`, an optional ReLU, then (x − mean) / std."""

    offsets: tuple[int, ...]
    weight: np.ndarray
    bias: np.ndarray
    has_relu: bool = False
    norm: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def span(self) -> int:
        """The context width: the input frame count minus the output frame count."""
        return max(self.offsets) - min(self.offsets)

    def fold_input_norm(self, mean: np.ndarray, std: np.ndarray) -> Layer:
        """Return a layer with the input normalisation (x − `mean`) / `std` folded into it."""
        tap_count = len(self.offsets)
        weight = self.weight / np.tile(std, tap_count)
        return replace(self, weight=weight, bias=self.bias - weight @ np.tile(mean, tap_count))

    @cached_property
    def deferred_norm(self) -> tuple[np.ndarray, np.ndarray]:
        """The (mean, std) that normalise the result of `__call__` into the layer's output."""
        mean, std = self.norm or (0, np.ones_like(self.bias))
        return mean - self.bias, std

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Map (frames, inputs) to (frames − span, outputs), without applying `deferred_norm`.

        relu(y + b) = max(y, −b) + b, so deferring the bias b saves a pass over the output.
        """
        offsets, output_count = self.offsets, len(x) - self.span
        if len(offsets) == 3 and offsets[1] - offsets[0] == offsets[2] - offsets[1] > 0:
            y = self._apply_toom_cook(x, self.span // 2)[:output_count]
        else:
            taps = [x[offset - min(offsets) :][:output_count] for offset in offsets]
            y = (np.hstack(taps) if len(taps) > 1 else x) @ self.weight.T
        return np.maximum(y, -self.bias, out=y) if self.has_relu else y

    @cached_property
    def _transformed_filters(self) -> np.ndarray:
        return np.tensordot(_FILTER_TRANSFORM, self.weight.T.reshape(3, -1, len(self.bias)), 1)

    def _apply_toom_cook(self, x: np.ndarray, dilation: int) -> np.ndarray:
        tile_count, width = -(-(len(x) - 2 * dilation) // (4 * dilation)), dilation * x.shape[1]
        padded = np.zeros((4 * tile_count + 2, width), np.float32)  # `dilation` frames per row.
        padded.ravel()[: x.size] = x.ravel()
        row_stride, item_stride = padded.strides
        transformed = np.empty((6, tile_count, width), np.float32)
        window_strides = 4 * row_stride, row_stride, item_stride
        windows = as_strided(padded, (tile_count, 6, width), window_strides)
        np.matmul(_INPUT_TRANSFORM, windows, out=transformed.swapaxes(0, 1))
        products = transformed.reshape(6, -1, x.shape[1]) @ self._transformed_filters
        y = _OUTPUT_TRANSFORM @ products.reshape(6, tile_count, -1).swapaxes(0, 1)
        return y.reshape(-1, len(self.bias))


@dataclass(frozen=True)
class XVector:
    """Frame-level layers, statistics pooling (mean and standard deviation), and segment layers."""

    frame_layers: tuple[Layer, ...]
    segment_layers: tuple[Layer, ...]
    variance_floor: float = VARIANCE_FLOOR
    min_chunk: int = MIN_CHUNK_FRAMES
    max_chunk: int = MAX_CHUNK_FRAMES

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> XVector:
        """Build the network from the state dict of a `Tdnn`."""
        names = "affine.weight", "affine.bias", "norm.running_mean", "norm.running_var"
        layers = []
        for layer_index, offsets in enumerate(FRAME_OFFSETS, 1):
            weight, bias, mean, variance = (state[f"tdnn{layer_index}.{name}"] for name in names)
            norm = mean, np.sqrt(variance + BATCH_NORM_EPSILON)
            layers.append(Layer(offsets, weight, bias, True, norm))
        return cls(tuple(layers), (Layer((0,), state["tdnn6.weight"], state["tdnn6.bias"]),))

    @property
    def input_dim(self) -> int:
        first_layer = self.frame_layers[0]
        return first_layer.weight.shape[1] // len(first_layer.offsets)

    @cached_property
    def _folded_layers(self) -> tuple[Layer, ...]:
        """The frame layers, each with the previous layer's `deferred_norm` folded in."""
        layers = [self.frame_layers[0]]
        for layer in self.frame_layers[1:]:
            layers.append(layer.fold_input_norm(*layers[-1].deferred_norm))
        return tuple(layers)

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Average the embeddings of consecutive chunks, as nnet3-xvector-compute does."""
        embeddings, frame_counts = [], []
        for chunk in split_blocks(frames, self.max_chunk):
            frame_counts.append(len(chunk))
            if (pad_count := self.min_chunk - len(chunk)) > 0:
                pad_before = pad_count // 2
                chunk = np.pad(chunk, ((pad_before, pad_count - pad_before), (0, 0)), "edge")
            embeddings.append(self.embed_chunk(chunk))
        return np.average(embeddings, axis=0, weights=frame_counts).astype(np.float32)

    def embed_chunk(self, frames: np.ndarray) -> np.ndarray:
        span = sum(layer.span for layer in self.frame_layers)
        output_count = len(frames) - span
        sums = np.zeros((2, len(self.frame_layers[-1].bias)))
        block_size = -(-output_count // -(-output_count // _MAX_BLOCK_FRAMES))
        for start in range(0, output_count, block_size):
            x = frames[start : start + block_size + span]
            for layer in self._folded_layers:
                x = layer(x)
            # Centring limits rounding error in the variance.
            x -= self._folded_layers[-1].deferred_norm[0]
            sums += np.ones(len(x), np.float32) @ x, np.einsum("ij,ij->j", x, x)
        return self._run_segment_layers(*sums / output_count)

    def _run_segment_layers(self, mean: np.ndarray, mean_square: np.ndarray) -> np.ndarray:
        std = self._folded_layers[-1].deferred_norm[1]
        variance = np.maximum((mean_square - mean**2) / std**2, self.variance_floor)
        x = np.concatenate([mean / std, np.sqrt(variance)], dtype=np.float32)[None]
        for layer in self.segment_layers:
            x = (layer(x) - layer.deferred_norm[0]) / layer.deferred_norm[1]
        return x[0]
