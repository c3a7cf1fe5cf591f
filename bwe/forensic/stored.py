"""The adaptation and calibration sets that the recipe stores next to its extractor.

A stored set holds a `ClipSet`'s cache entries for `CLEAN_CONDITIONS`.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bwe.errors import BweError
from bwe.extend import Extender, compute_extender_identity, get_extender_class
from bwe.forensic.cache import CacheEntry, EmbeddingCache
from bwe.forensic.condition import CLEAN_CONDITIONS
from bwe.forensic.embedder import Embedder
from bwe.forensic.embeddings import EmbeddedClips
from bwe.forensic.sets import SURVEY_KEY, VERSION, ClipSet, format_cache_key
from bwe.forensic.sources import subsample_by_speaker
from bwe.forensic.variants import SetVariant
from bwe.pipe.reading import parse_archive_location
from bwe.pipe.sources import ClipSource, is_data_dir, list_sources
from bwe.util.options import from_args, to_args
from bwe.util.progress import Progress

STORED_SETS = "compare"
"""The name of their directory."""
SPLITS = {"calibration": "dev", "adaptation": "train"}
_MAX_RECOMPUTED_ADAPTATION_CLIPS = 200


class StoredSet(NamedTuple):
    path: Path
    rows: EmbeddedClips
    metadata: dict[str, Any]

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def extender(self) -> Extender:
        method, options = self.metadata["method"], self.metadata["options"]
        return from_args(get_extender_class(method), options, str(self.path))

    def build_clip_set(self, embedder: Embedder, progress: Progress) -> ClipSet:
        """Return the set, with the stored embeddings in its cache if `embedder` produced them."""
        sources, metadata = self._find_sources(), self.metadata
        is_compatible = [metadata["method"], metadata["extender"], metadata["model"]] == [
            embedder.method,
            compute_extender_identity(embedder.extender),
            embedder.extractor.identity,
        ]
        if not (is_compatible or sources):
            raise BweError(
                f"{self.path}: was made with another extractor or extender, and its audio is "
                f"missing; rerun stage 9 on its work dir, or pass --{self.name}"
            )
        if self.name == "adaptation" and sources:
            sources = subsample_by_speaker(sources, _MAX_RECOMPUTED_ADAPTATION_CLIPS)
        clips = ClipSet(self.name, metadata["origin"], embedder, sources, progress)
        # Earlier versions selected speech differently, which matters for calibration.
        is_stale = metadata.get("version") != VERSION and self.name == "calibration" and sources
        if is_compatible and not is_stale:
            clips.cache.entries |= self._list_cache_entries()
        return clips

    def _list_cache_entries(self) -> dict[str, CacheEntry]:
        rows, metadata = self.rows, self.metadata
        survey = CacheEntry(
            rows.select(np.unique(rows.clip_indices, return_index=True)[1]),
            {
                "synthetic": metadata["synthetic_voices"],
                "speechless": [],
                "channels": metadata["channels"],
            },
        )
        return {SURVEY_KEY: survey} | {
            format_cache_key(SetVariant(clean)): CacheEntry(
                rows.select(rows.bands == clean.band), {}
            )
            for clean in CLEAN_CONDITIONS
        }

    def _find_sources(self) -> list[ClipSource]:
        """Return its clips in the work dir's data, or none if any is missing."""
        data_dir = self.path.parent / "../../../data" / SPLITS[self.name]
        if not is_data_dir(data_dir):
            return []
        by_key = {source.key: source for source in list_sources(data_dir)}
        if (labels := self.metadata.get("sources")) is not None:
            if not all(key in by_key for key, _ in labels):
                return []
            sources = [by_key[key]._replace(speaker=speaker) for key, speaker in labels]
        else:  # A set with no version lists only its speakers.
            speakers, clip_count = self.rows.speaker_names, len(np.unique(self.rows.clip_indices))
            sources = [source for source in by_key.values() if source.speaker in speakers]
            sources = sources and subsample_by_speaker(sources, clip_count)
        return sources if _are_readable(sources) else []


def _are_readable(sources: list[ClipSource]) -> bool:
    """Check that every file exists, and that the first command runs."""
    commands = [source.pipe for source in sources if source.pipe.source.endswith("|")]
    names = (source.pipe.source for source in sources if not source.pipe.source.endswith("|"))
    try:
        for command in commands[:1]:
            command.load_audio()
    except BweError:
        return False
    locations = (parse_archive_location(name) or (Path(name), 0) for name in names)
    return all(path.is_file() for path, _ in locations)


def load_stored_sets(model: Path) -> list[StoredSet]:
    """Return the sets that are stored next to the file `model`."""
    paths = (model.parent / STORED_SETS / f"{name}.safetensors" for name in SPLITS)
    return [_migrate_set(path, *EmbeddedClips.load(path)) for path in paths if path.is_file()]


def _migrate_set(path: Path, rows: EmbeddedClips, metadata: dict[str, Any]) -> StoredSet:
    metadata = {"synthetic_voices": metadata["synthetic"], "channels": {}} | metadata
    if metadata.get("version") != VERSION:
        rows = replace(rows, acoustic_features=rows.acoustic_features[:, :0])
    if metadata["method"] == "neural":  # In 874edf7, that named the weights of `neural_high`.
        extender = compute_extender_identity(get_extender_class("neural_high")())
        if metadata["extender"][-1] == extender[-1]:
            metadata |= {"method": "neural_high", "options": [], "extender": extender}
    return StoredSet(path, rows, metadata)


def save_set(clips: ClipSet, directory: Path, *, synthetic: bool) -> None:
    """Embed a set, and write it into `directory` instead of the user's cache.

    `synthetic` is whether the system was trained on the demo's speakers.
    """
    embedder, clips.cache = clips.embedder, EmbeddingCache()
    rows = [clips.get_embeddings(SetVariant(condition)) for condition in CLEAN_CONDITIONS]
    metadata = {
        "version": VERSION,
        "method": embedder.method,
        "options": to_args(embedder.extender),
        "extender": compute_extender_identity(embedder.extender),
        "model": embedder.extractor.identity,
        "origin": clips.origin,
        "sources": [[source.key, source.speaker] for source in clips.sources],
        "synthetic": synthetic,
        "synthetic_voices": clips.is_synthetic,
        "channels": clips.survey.metadata["channels"],
    }
    EmbeddedClips.concatenate(rows).save(directory / f"{clips.name}.safetensors", metadata)
