"""The corpus listing for stage 0: the checksum and the screening result of each entry."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from weakref import WeakKeyDictionary

from cachetools import cached

from bwe.models.work_dir import read_json
from bwe.recipe.corpora import PUBLIC_CORPORA, call_corpus, data_dirs, directory_corpus
from bwe.recipe.corpora.checksums import ChecksumCache
from bwe.recipe.corpora.corpus import Corpus, SplitRequirements
from bwe.recipe.corpora.locations import CorpusLocations
from bwe.recipe.corpora.training_speakers import read_training_speakers
from bwe.recipe.plan.study import Study
from bwe.util.files import compute_digest, write_lines
from bwe.util.options import to_fingerprint_args
from bwe.util.progress import open_progress_bar

CACHE_DIRECTORY = ".cache"
CLIP, NOISE = "clip", "sound"
"""The entry types. A clip must contain speech; an augmentation noise only needs a signal."""
_SCREENING_VERSION = 1


@dataclass
class ScreeningResults:
    """Cached screening results. A clip that has passed is not decoded again, even if it moves."""

    criteria: str
    passed: list[str] = field(default_factory=list)
    """The screening key (entry type and checksum) of each entry that has passed."""
    failed: dict[str, str] = field(default_factory=dict)
    """The reason for each entry that failed the last screening."""

    @classmethod
    def read(cls, study: Study) -> ScreeningResults:
        conf, path = study.conf, study.work_dir / CACHE_DIRECTORY / "verdicts.json"
        screening_args = (
            to_fingerprint_args(conf.mfcc),
            to_fingerprint_args(conf.vad),
            conf.recipe.audio_channel,
        )
        criteria = compute_digest([_SCREENING_VERSION, screening_args])
        record = read_json(path)
        return cls(**record) if record.get("criteria") == criteria else cls(criteria)

    def write(self, work_dir: Path) -> None:
        write_lines(work_dir / CACHE_DIRECTORY / "verdicts.json", [json.dumps(vars(self))])


class CorpusListing:
    """The whole corpus, before any clip is excluded."""

    def __init__(self, study: Study) -> None:
        self.requirements = _build_split_requirements(study)
        self.corpus = _read_corpus(study, self.requirements)
        self.checksums = ChecksumCache(study.work_dir / CACHE_DIRECTORY / "checksums.json")
        self.screening_results = ScreeningResults.read(study)
        self._noise_types = study.conf.augment.kinds

    @cached_property
    def entry_checksums(self) -> dict[str, str]:
        """The checksum of each clip and noise, keyed by its wav.scp entry."""
        entries = [c.source for split in self.corpus.splits.values() for c in split.clips.values()]
        entries += [file for files in self.corpus.noises.values() for file in files]
        with open_progress_bar("checksums") as progress:
            entry_checksums = self.checksums.compute_checksums(entries, progress)
        self.checksums.prune_unused()
        return entry_checksums

    def format_screening_key(self, entry_type: str, entry: str) -> str:
        return f"{entry_type} {self.entry_checksums[entry]}"

    def iterate_unverified_entries(self) -> Iterator[tuple[str, str, str]]:
        """Yield (split name or noise type, entry type, entry) for each entry not yet passed."""
        passed_keys = set(self.screening_results.passed)
        for split_name, split in self.corpus.splits.items():
            for clip in split.clips.values():
                if self.format_screening_key(CLIP, clip.source) not in passed_keys:
                    yield split_name, CLIP, clip.source
        for noise_type in self._noise_types:
            for file in self.corpus.noises.get(noise_type, ()):
                if self.format_screening_key(NOISE, file) not in passed_keys:
                    yield noise_type, NOISE, file

    def get_failures(self) -> dict[str, str]:
        """Return the failure reason for each entry that is unreadable or contains no speech."""
        reasons = self.screening_results.failed
        entries = (entry for _, _, entry in self.iterate_unverified_entries()) if reasons else ()
        return {entry: reasons[entry] for entry in entries if entry in reasons}

    def format_failures(self) -> list[str]:
        """Return one line per failed entry. A data dir's clip is prefixed with its utterance id."""
        failures = self.get_failures()
        lines = dict(failures)
        for split in self.corpus.splits.values() if failures else ():
            for utt, clip in split.clips.items():
                if clip.source in failures and clip.name == utt:
                    lines[clip.source] = f"{utt}: {failures[clip.source]}"
        return sorted(lines.values())


@cached(WeakKeyDictionary(), key=lambda study: study)
def get_corpus_listing(study: Study) -> CorpusListing:
    """Return the listing, cached per `study`: a stage lists and checksums the corpus once."""
    return CorpusListing(study)


def _build_split_requirements(study: Study) -> SplitRequirements:
    if not study.pretrained:
        return SplitRequirements()
    has_all_backends = all(pretrained.backend for pretrained in study.pretrained.values())
    training_speakers = frozenset().union(
        *(read_training_speakers(pretrained.model) for pretrained in study.pretrained.values())
    )
    return SplitRequirements(
        "unused" if has_all_backends else "optional", study.conf.recipe.recentre, training_speakers
    )


def get_corpus_locations(study: Study) -> CorpusLocations:
    lists_directory = study.work_dir / "data/lists"
    return CorpusLocations(study.conf.corpora, study.corpus_directory, lists_directory)


def _read_corpus(study: Study, requirements: SplitRequirements) -> Corpus:
    if study.eg in PUBLIC_CORPORA:
        return resolve_name(PUBLIC_CORPORA[study.eg])(get_corpus_locations(study), requirements)
    root_directory = study.corpus_directory
    if data_dirs.has_data_dirs(root_directory):
        return data_dirs.read_data_dirs(root_directory, requirements, study.start)
    if call_corpus.is_call_corpus(root_directory):
        return call_corpus.read_call_corpus(
            root_directory, requirements, study.conf.recipe.audio_channel
        )
    return directory_corpus.read_directory_corpus(root_directory, requirements)
