"""Block-wise processing of arrays of any length in bounded memory.

A large array is an ndarray that is memory-mapped from a temporary file. The loops in this module
release the mapped pages after each block, which keeps the resident memory small.
"""

import mmap
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Literal

import numpy as np

from bwe.errors import BweError

BLOCK_SIZE = 1 << 21
"""Samples per block: about two minutes at 16 kHz."""
MAX_MEMORY_BYTES = 32 << 20
"""Arrays larger than this are stored in a temporary file."""

_memory_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_lock = threading.Lock()


def iterate_block_starts(length: int, block_size: int) -> Iterator[int]:
    """Yield the start index of each block. A `length` of 0 gives one block.

    After each block, release the pages of all memory maps.
    """
    for start in range(0, length or 1, block_size):
        yield start
        if _memory_maps:
            with _lock:
                for memory_map in _memory_maps:
                    memory_map.madvise(mmap.MADV_DONTNEED)


def split_blocks(array: np.ndarray, block_size: int | None = None) -> Iterator[np.ndarray]:
    """Yield consecutive views of `block_size` rows (default: `BLOCK_SIZE`)."""
    step = block_size or BLOCK_SIZE
    return (array[start : start + step] for start in iterate_block_starts(len(array), step))


def concatenate_blocks(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate one or more blocks. A result over `MAX_MEMORY_BYTES` is memory-mapped."""
    blocks, buffered, byte_count = iter(blocks), [], 0
    for block in blocks:
        buffered.append(block)
        if (byte_count := byte_count + block.nbytes) > MAX_MEMORY_BYTES:
            return _concatenate_in_file(chain(buffered, blocks), block)
    return np.concatenate(buffered) if buffered[1:] else np.ascontiguousarray(buffered[0])


def _concatenate_in_file(blocks: Iterable[np.ndarray], template: np.ndarray) -> np.ndarray:
    with tempfile.TemporaryFile(buffering=0) as file:
        for block in blocks:
            try:
                block.astype(template.dtype, order="C", copy=False).tofile(file)
            except OSError:
                raise BweError(
                    f"{tempfile.gettempdir()}: has no free space for a long recording; "
                    "free some space, or set TMPDIR to another directory"
                ) from None
        memory_map = mmap.mmap(file.fileno(), 0)
    with _lock:
        _memory_maps.add(memory_map)
    return np.frombuffer(memory_map, template.dtype).reshape(-1, *template.shape[1:])


def apply_in_blocks(
    function: Callable[[np.ndarray], np.ndarray],
    array: np.ndarray,
    margin: int,
    block_size: int | None = None,
    output_ratio: int = 1,
) -> np.ndarray:
    """Return `function(array)`, computed in blocks of `block_size` rows.

    `function` may depend on at most `margin` rows of context on each side, and must return
    `output_ratio` rows per input row. If it splits its input into frames, the hop must divide both
    `margin` and `block_size`.
    """
    return apply_in_slices(
        lambda span: function(array[span]), len(array), margin, block_size, output_ratio
    )


def apply_in_slices(
    function: Callable[[slice], np.ndarray],
    length: int,
    margin: int,
    block_size: int | None = None,
    output_ratio: int = 1,
) -> np.ndarray:
    """Like `apply_in_blocks`, but pass `function` a slice, so that it can index several arrays."""
    step = block_size or BLOCK_SIZE

    def process_block(block_start: int) -> np.ndarray:
        context_start = max(block_start - margin, 0)
        output = function(slice(context_start, block_start + step + margin))
        return output[output_ratio * (block_start - context_start) :][: output_ratio * step]

    return concatenate_blocks(map(process_block, iterate_block_starts(length, step)))


def pad_samples(
    samples: np.ndarray,
    left_padding: int,
    right_padding: int,
    mode: Literal["constant", "symmetric"],
) -> np.ndarray:
    """Pad `samples` as `np.pad` does, in bounded memory."""
    if len(samples) <= BLOCK_SIZE:
        return np.pad(samples, (left_padding, right_padding), mode)
    head = np.pad(samples[: left_padding + 1], (left_padding, 0), mode)[:left_padding]
    tail = np.pad(samples[-right_padding - 1 :], (0, right_padding), mode)[right_padding + 1 :]
    return concatenate_blocks(chain([head], split_blocks(samples), [tail]))
