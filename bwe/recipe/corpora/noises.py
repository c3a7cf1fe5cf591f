"""MUSAN and RIRS_NOISES, as Kaldi's x-vector recipes use them."""

from collections.abc import Callable
from pathlib import Path

from bwe.audio.io import list_audio_names
from bwe.errors import BweError
from bwe.recipe.corpora.corpus import Corpus, Split
from bwe.recipe.corpora.locations import CorpusLocations, create_layout_error
from bwe.util.files import read_numbered_lines

MUSAN_DIRECTORIES = {"noise": "noise", "music": "music", "babble": "speech"}
_RIR_LISTS = [f"simulated_rirs/{size}room/rir_list" for size in ("small", "medium")]
_LAYOUTS = {
    "musan": "{music,noise,speech}/<source>/*.wav, with music/<source>/ANNOTATIONS",
    "rirs": "simulated_rirs/{small,medium}room/rir_list, and the files that those list",
}


def build_corpus_with_public_noises(splits: dict[str, Split], locations: CorpusLocations) -> Corpus:
    """Build a corpus, with MUSAN and the small and medium room RIRs if `splits` has train."""
    if "train" not in splits:
        return Corpus(splits)
    musan_root, rirs_root = ensure_noise_roots(locations)
    names = {
        noise_type: list_audio_names(musan_root / directory)
        for noise_type, directory in MUSAN_DIRECTORIES.items()
    }
    annotated_stems = {
        line.split()[0]
        for path in (musan_root / "music").glob("*/ANNOTATIONS")
        for _, line in read_numbered_lines(path)
    }
    names["music"] = [name for name in names["music"] if Path(name).stem in annotated_stems]
    if not all(names.values()):
        raise create_layout_error("musan", musan_root, _LAYOUTS["musan"])
    rir_names = [n for path in _RIR_LISTS for n in _read_rir_list(rirs_root, rirs_root / path)]
    noises = {"reverb": [f"{rirs_root}/{name}" for name in rir_names]}
    for noise_type, directory in MUSAN_DIRECTORIES.items():
        noises[noise_type] = [f"{musan_root}/{directory}/{name}" for name in names[noise_type]]
    return Corpus(splits, noises)


def ensure_noise_roots(locations: CorpusLocations) -> tuple[Path, Path]:
    """Return the roots of MUSAN and RIRS_NOISES, downloading either if it is missing."""

    def is_musan_root(path: Path) -> bool:
        return all((path / name).is_dir() for name in MUSAN_DIRECTORIES.values())

    def is_rirs_root(path: Path) -> bool:
        return all((path / name).is_file() for name in _RIR_LISTS)

    return (
        _ensure_corpus_root(locations, "musan", "17/musan.tar.gz", is_musan_root),
        _ensure_corpus_root(locations, "rirs", "28/rirs_noises.zip", is_rirs_root),
    )


def _ensure_corpus_root(
    locations: CorpusLocations, corpus: str, archive: str, is_corpus_root: Callable[[Path], bool]
) -> Path:
    root = locations.find_directory(corpus, is_corpus_root)
    if not root.exists() and not getattr(locations.settings, corpus):
        locations.download_archive(archive, root.name, root)
    if not is_corpus_root(root):
        raise create_layout_error(corpus, root, _LAYOUTS[corpus])
    return root


def _read_rir_list(root: Path, list_path: Path) -> list[str]:
    """Each line ends in a path that starts with RIRS_NOISES, even if `root` has another name."""
    directory = list_path.parent.relative_to(root)
    existing_names = {f"{directory}/{name}" for name in list_audio_names(list_path.parent)}
    names = []
    for line_number, line in read_numbered_lines(list_path):
        if (name := line.split()[-1].partition("RIRS_NOISES/")[2]) not in existing_names:
            raise BweError(
                f"{list_path}:{line_number}: its file is not in {root}; unpack the zip again"
            )
        names.append(name)
    return names
