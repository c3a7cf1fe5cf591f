"""Parallel embedding extraction: in a thread pool on the CPU, or in batches on a GPU."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

import numpy as np

from bwe.embed.extractor import BatchNetwork, EmbeddingResult, PreparedClip
from bwe.errors import add_error_context
from bwe.jobs.threads import map_in_threads

_MAX_BUFFER_BYTES = 512 << 20  # Input is buffered so that clips of equal length share a batch.
_MAX_BUFFER_CLIPS = 8192
_MAX_BATCH_SECONDS = 400


def embed_in_batches[C, K](
    prepare: Callable[[C], PreparedClip | None],
    clips: Iterable[tuple[K, C]],
    get_name: Callable[[K], str] = str,
) -> Iterator[tuple[K, EmbeddingResult]]:
    """Embed `(key, clip)` pairs in input order. Errors are prefixed with `get_name(key)`.

    `prepare` runs in a thread pool. A clip is skipped if `prepare` returns None.
    """

    def process_on_cpu(clip: tuple[K, C]) -> tuple[K, PreparedClip | EmbeddingResult | None]:
        with add_error_context(get_name(clip[0])):
            prepared = prepare(clip[1])
            if prepared and not _is_batchable(prepared):
                return clip[0], prepared.compute_embedding()
            return clip[0], prepared

    buffer: list[tuple[K, PreparedClip | EmbeddingResult]] = []
    buffer_bytes = 0
    for key, result in map_in_threads(process_on_cpu, clips):
        if result is None:
            continue
        buffer.append((key, result))
        buffer_bytes += result.frames.nbytes if isinstance(result, PreparedClip) else 0
        if not 0 < buffer_bytes < _MAX_BUFFER_BYTES or len(buffer) == _MAX_BUFFER_CLIPS:
            yield from _flush_buffer(buffer, get_name)
            buffer, buffer_bytes = [], 0
    yield from _flush_buffer(buffer, get_name)


def _is_batchable(clip: PreparedClip) -> bool:
    network = clip.extractor.batch_network
    return network is not None and len(clip.frames) in network.supported_lengths


def _flush_buffer[K](
    buffer: list[tuple[K, PreparedClip | EmbeddingResult]], get_name: Callable[[K], str]
) -> Iterator[tuple[K, EmbeddingResult]]:
    """Run the buffered `PreparedClip`s in batches, and yield all results in buffer order."""
    frames_by_network: dict[BatchNetwork, dict[int, np.ndarray]] = {}
    for index, (_, clip) in enumerate(buffer):
        if isinstance(clip, PreparedClip) and clip.extractor.batch_network:
            frames_by_network.setdefault(clip.extractor.batch_network, {})[index] = clip.frames
    embeddings: dict[int, np.ndarray] = {}
    for network, frames in frames_by_network.items():
        for batch in _iterate_batches(network, frames):
            embeddings.update(zip(batch, network.run([frames[i] for i in batch]), strict=True))
    for index, (key, clip) in enumerate(buffer):
        if isinstance(clip, PreparedClip):
            with add_error_context(get_name(key)):
                clip = clip.build_result(embeddings[index])
        yield key, clip


def _iterate_batches(network: BatchNetwork, frames: dict[int, np.ndarray]) -> Iterator[list[int]]:
    """Yield the keys of `frames` in batches of at most `_MAX_BATCH_SECONDS`, or of one clip.

    Clips in a batch have equal length unless `network.supports_padding`, since padding changes
    the embeddings of most networks.
    """
    longest_first = sorted(frames, key=lambda index: -len(frames[index]))
    max_batch_frames = _MAX_BATCH_SECONDS * network.frames_per_second
    groups = groupby(longest_first, lambda index: network.supports_padding or len(frames[index]))
    for _, group in groups:
        indices = list(group)
        while indices:
            batch_size = max(max_batch_frames // len(frames[indices[0]]), 1)
            yield indices[:batch_size]
            del indices[:batch_size]
