"""LibriSpeech, downloaded on demand. A chapter is a session; the recipe generates the trials."""

from pathlib import Path

from bwe.audio.io import list_audio_names
from bwe.errors import BweError
from bwe.recipe.corpora.corpus import (
    Clip,
    Corpus,
    SplitRequirements,
    build_public_splits,
    deduplicate_stems,
)
from bwe.recipe.corpora.locations import LIBRISPEECH_SUBSETS, CorpusLocations, create_layout_error
from bwe.recipe.corpora.noises import build_corpus_with_public_noises

LAYOUT = "<part>/<speaker>/<chapter>/<speaker>-<chapter>-0000.flac, with parts such as dev-clean"


def _is_corpus_root(root: Path) -> bool:
    return any((root / subset).is_dir() for subset in LIBRISPEECH_SUBSETS)


def read_librispeech(locations: CorpusLocations, requirements: SplitRequirements) -> Corpus:
    conf, root = locations.settings, locations.find_directory("librispeech", _is_corpus_root)
    if not _is_corpus_root(root) and any(root.glob("[!.]*")):
        raise create_layout_error("librispeech", root, LAYOUT)
    subsets = {"dev": conf.librispeech_dev, "eval": conf.librispeech_eval}
    if requirements.uses_train_split(
        any((root / subset).exists() for subset in conf.librispeech_train)
    ):
        subsets["train"] = conf.librispeech_train
    clips = {
        split: [
            clip for subset in subsets[split] for clip in _read_subset(locations, root / subset)
        ]
        for split in subsets
    }
    return build_corpus_with_public_noises(
        build_public_splits(clips, conf.train_utterances), locations
    )


def _read_subset(locations: CorpusLocations, directory: Path) -> list[Clip]:
    if not directory.exists():
        try:
            locations.download_archive(
                f"12/{directory.name}.tar.gz", f"LibriSpeech/{directory.name}", directory
            )
        except BweError as error:
            raise BweError(f"{error}. Expected in {directory.parent}: {LAYOUT}") from None
    names = list_audio_names(directory)
    if not names or any(name.count("/") != 2 for name in names):
        raise create_layout_error("librispeech", directory, LAYOUT)
    return [Clip.from_relative_path(directory, name) for name in deduplicate_stems(names)]
