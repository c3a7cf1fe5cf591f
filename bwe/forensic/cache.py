"""The cache of a set's embeddings, with one entry for each condition."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from bwe.errors import BweError
from bwe.forensic.embeddings import EmbeddedClips
from bwe.util.files import compute_digest


class CacheEntry(NamedTuple):
    rows: EmbeddedClips
    metadata: dict[str, Any]


@dataclass
class EmbeddingCache:
    """Keeps `entries` in memory. A set that the recipe stored is loaded into them.

    With `get_fingerprint`, which identifies the audio and the model, computed entries also go to
    the user's cache directory.
    """

    get_fingerprint: Callable[[], str] | None = None
    entries: dict[str, CacheEntry] = field(default_factory=dict)

    def get(self, key: str, compute: Callable[[], CacheEntry]) -> CacheEntry:
        """Return the entry `key`, and call `compute` only if it is not cached."""
        if key not in self.entries:
            self.entries[key] = self._load_or_compute(key, compute)
        return self.entries[key]

    def _load_or_compute(self, key: str, compute: Callable[[], CacheEntry]) -> CacheEntry:
        if not self.get_fingerprint:
            return compute()
        name = compute_digest([self.get_fingerprint(), key])
        path = _get_directory() / f"{name}.safetensors"
        with suppress(BweError):  # The file is missing or corrupt.
            return CacheEntry(*EmbeddedClips.load(path))
        entry = compute()
        with suppress(OSError):  # If the cache is full or read-only, the next case recomputes it.
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            entry.rows.save(path, entry.metadata)
            path.chmod(0o600)
        return entry


def _get_directory() -> Path:
    return platformdirs.user_cache_path("bwe") / "sets"


def restrict_cache_permissions() -> None:
    """Make the user's cached embeddings and speaker names readable by their owner only."""
    with suppress(OSError):  # There is no cache yet, or it is another user's.
        if (directory := _get_directory()).stat().st_mode & 0o077:
            for path in directory.glob("*.safetensors"):
                path.chmod(0o600)
            directory.chmod(0o700)
