"""Migration of a format 2 work dir (release 874edf7), so that a rerun retrains no model.

Format 2 fingerprinted audio by its names, sizes and mtimes; the current format uses checksums.
`bwe.models.format_2` reads the ONNX extractor of such a work dir until stage 4 imports it again.
"""

import os
import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from bwe.models.format_2 import is_format_2_record
from bwe.pipe.entry import Pipe
from bwe.recipe.corpora import PUBLIC_CORPORA
from bwe.recipe.corpora.corpus import Corpus, Split
from bwe.recipe.corpora.noises import MUSAN_DIRECTORIES, ensure_noise_roots
from bwe.recipe.engine.task_cache import Task, TaskCache
from bwe.recipe.plan.study import Study
from bwe.recipe.stages.listing import (
    NOISE,
    CorpusListing,
    get_corpus_listing,
    get_corpus_locations,
)
from bwe.recipe.stages.prepare import NOISES_TASK, Prepare
from bwe.util.files import compute_digest, read_numbered_lines

_PREPARE_VERSION = 1


def read_start_directory(work_dir: Path) -> str:
    """Return `Study.start`, which format 2 stored only in the `cd` of each command, or ""."""
    scp_path = work_dir / "data/eval/wav.scp"
    first_line = next(read_numbered_lines(scp_path), (0, ""))[1] if scp_path.exists() else ""
    return shlex.split(first_line)[2] if first_line.split()[1:2] == ["cd"] else ""


def migrate_cache_records(study: Study) -> None:
    """Give the current key to each format 2 record of stage 0 whose audio is unchanged.

    A record keeps its id, so the tasks that depend on it stay up to date.
    """
    task_cache, listing = TaskCache(study), get_corpus_listing(study)
    prepare, corpus = Prepare(study, "prepare"), listing.corpus

    def has_matching_key(task: Task, format_2_settings: object) -> bool:
        key = task_cache.compute_key(replace(task, settings=format_2_settings), _PREPARE_VERSION)
        return task_cache.read_record(task.name)["key"] == key

    def update_key(task: Task) -> None:
        key = task_cache.compute_key(task, _PREPARE_VERSION)
        task_cache.write_record(task.name, task_cache.read_record(task.name) | {"key": key})

    audio_channel = study.conf.recipe.audio_channel
    for split_name, split in corpus.splits.items():
        if not is_format_2_record(task_cache.read_record(f"data/{split_name}")):
            continue
        task, fingerprint = prepare.build_data_task(split_name, split), _hash_split(study, split)
        if has_matching_key(task, [fingerprint, audio_channel] if audio_channel else fingerprint):
            if split_name == "train" and task_cache.read_record("features/train_aug"):
                _skip_training_data_screening(listing, study.work_dir)
            update_key(task)
    if "train" in corpus.splits and is_format_2_record(task_cache.read_record(NOISES_TASK)):
        task, settings = prepare.build_noises_task(corpus), _hash_noises(study, corpus)
        if study.conf.recipe.noise_study:
            settings = [
                settings,
                _hash_split(study, corpus.splits["dev"]),
                study.conf.augment.kinds,
            ]
        if has_matching_key(task, settings):
            update_key(task)


def _skip_training_data_screening(listing: CorpusListing, work_dir: Path) -> None:
    """Mark the training clips and noises as passed, since excluding one would force retraining."""
    listing.screening_results.passed += [
        listing.format_screening_key(entry_type, entry)
        for group_name, entry_type, entry in listing.iterate_unverified_entries()
        if group_name == "train" or entry_type == NOISE
    ]
    listing.screening_results.write(work_dir)


def _hash_split(study: Study, split: Split) -> str:
    """Return the format 2 fingerprint of `split`, which depends on the corpus type."""
    clips = split.clips.values()
    if study.eg in PUBLIC_CORPORA:
        return compute_digest([clip.name for clip in clips])
    if not study.start:
        return _hash_files(study.corpus_directory, (clip.source for clip in clips))
    pipes, rows = [Pipe.parse(clip.source) for clip in clips], []
    for clip, pipe in zip(clips, pipes, strict=True):
        source = pipe.source.removeprefix(f"{study.start}/")
        row = [clip.name, clip.speaker, source, repr(pipe.steps)]
        rows.append([*row, pipe.audio_channel] if pipe.audio_channel else row)
    return compute_digest([_hash_files(study.start, (pipe.source for pipe in pipes)), rows])


def _hash_noises(study: Study, corpus: Corpus) -> object:
    """Return the format 2 fingerprint of the augmentation noises."""
    noises = corpus.effective_noises
    if study.eg not in PUBLIC_CORPORA:
        return {name: _hash_files(study.corpus_directory, paths) for name, paths in noises.items()}
    musan_root, rirs_root = ensure_noise_roots(get_corpus_locations(study))
    musan_names = {
        noise_type: [path.removeprefix(f"{musan_root}/{directory}/") for path in noises[noise_type]]
        for noise_type, directory in MUSAN_DIRECTORIES.items()
    }
    rir_names = [path.removeprefix(f"{rirs_root}/") for path in noises["reverb"]]
    return compute_digest([musan_names, rir_names])


def _hash_files(root: Path, sources: Iterable[str]) -> str:
    """Hash files by their path relative to `root`, size and mtime, and commands by their text."""
    prefix = f"{root}/"
    return compute_digest({s.removeprefix(prefix): _read_size_and_mtime(s) for s in sources})


def _read_size_and_mtime(source: str) -> tuple[int, int] | None:
    try:
        stat = os.stat(source)  # noqa: PTH116  Path is too slow for a million files.
    except OSError:
        return None
    return stat.st_size, int(stat.st_mtime)
