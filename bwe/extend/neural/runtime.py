"""Running a model file of `neural` on audio of any length."""

import math
from collections.abc import Callable, Container, Iterator
from pathlib import Path

import numpy as np

from bwe.audio.blocks import concatenate_blocks, iterate_block_starts
from bwe.extend.neural.stft_parameters import HOP_SIZE
from bwe.extend.pretrained import WEIGHTS_DIRECTORY
from bwe.graphs.runtime import OnnxGraph
from bwe.training.weights import cache_by_file, load_weights

GRAPH_KEY = "graph"
"""The key of the ONNX graph in a model file. The file's other arrays are inputs of that graph."""
_BLOCK_FRAMES, _MARGIN_FRAMES = 1000, 50

type BlockExtender = Callable[[np.ndarray, int], np.ndarray]
"""Maps a block of upsampled audio, and the index of its first frame, to the extended block."""


def get_graph_path(weight_names: Container[str]) -> Path:
    """Return the bundled graph for a network of any width whose weights have `weight_names`."""
    has_low_band = "low_band.last.weight" in weight_names
    return WEIGHTS_DIRECTORY / ("both_bands.onnx" if has_low_band else "high_band.onnx")


@cache_by_file
def load_model(path: Path) -> BlockExtender:
    """Load a model into ONNX Runtime. A version 1 file has no graph, and uses the bundled one."""
    arrays, _ = load_weights(path, "neural")
    graph_bytes = bytes(arrays.pop(GRAPH_KEY, b"")) or get_graph_path(arrays).read_bytes()
    graph = OnnxGraph(path, allow_gpu=False, model_bytes=graph_bytes)
    weights = {spec.name: arrays[spec.name] for spec in graph.inputs[2:]}

    def extend_block(block: np.ndarray, first_frame: int) -> np.ndarray:
        feed = weights | {"samples": block[None], "first_frame": np.array(first_frame)}
        return graph.run(graph.output_names, feed)[0][0]

    return extend_block


def extend_with_crossfade(extend_block: BlockExtender, upsampled: np.ndarray) -> np.ndarray:
    """Extend 16 kHz `upsampled` in cross-faded blocks of at most 10 s.

    The network computes its speaker statistics separately for each block.
    """
    return concatenate_blocks(_iterate_crossfaded_blocks(extend_block, upsampled))


def _iterate_crossfaded_blocks(
    extend_block: BlockExtender, upsampled: np.ndarray
) -> Iterator[np.ndarray]:
    frame_count = math.ceil(len(upsampled) / HOP_SIZE)
    boundaries = np.linspace(0, frame_count, math.ceil(frame_count / _BLOCK_FRAMES) + 1).astype(int)
    fade_in = np.linspace(0, 1, 2 * _MARGIN_FRAMES * HOP_SIZE, dtype=np.float32)
    tail = upsampled[:0]
    for index in iterate_block_starts(len(boundaries) - 1, 1):
        start, end = max(boundaries[index] - _MARGIN_FRAMES, 0), boundaries[index + 1]
        block = upsampled[start * HOP_SIZE : (end + _MARGIN_FRAMES) * HOP_SIZE]
        output = extend_block(block, int(start))
        if index:
            output[: len(fade_in)] = output[: len(fade_in)] * fade_in + tail * fade_in[::-1]
        if end < frame_count:
            output, tail = np.split(output, [-len(fade_in)])
        yield output
