"""Deterministic subsampling of sequences."""

from collections.abc import Sequence


def subsample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return `max_count` evenly spaced items, or all items if there are fewer."""
    count = min(max_count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
