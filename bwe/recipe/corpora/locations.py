"""Local paths of the public corpora, and download URLs of the freely available ones."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bwe.errors import BweError
from bwe.recipe.corpora import download
from bwe.util.options import format_option_name, require_choice, validate_option

ARCHIVES = {
    "17/musan.tar.gz": "0c472d4fc0c5141eca47ad1ffeb2a7df",
    "28/rirs_noises.zip": "e6f48e257286e05de56413b4779d8ffb",
    "12/dev-clean.tar.gz": "42e2234ba48799c1f50f24a7926300a1",
    "12/dev-other.tar.gz": "c8d0bcc9cca99d4f8b62fcc847357931",
    "12/test-clean.tar.gz": "32fa31d27d2e1cad72775fee3f4849a9",
    "12/test-other.tar.gz": "fb5a50374b501bb3bac4815ee91d3135",
    "12/train-clean-100.tar.gz": "2a93770f6d5c6c964bc36631d331a522",
    "12/train-clean-360.tar.gz": "c0e676e450a7ff2f54aeade5171606fa",
    "12/train-other-500.tar.gz": "d1a0fd59409feb2c614ce4d30c387708",
}
"""OpenSLR's files, with their MD5 sums."""
LIBRISPEECH_SUBSETS = [n[3:].removesuffix(".tar.gz") for n in ARCHIVES if n.startswith("12/")]
SITW_LISTS = tuple(
    f"{enrol}-{test}" for enrol in ("core", "assist", "assistclean") for test in ("core", "multi")
)
VOXCELEB_LISTS = {"O": "veri_test2.txt", "E": "list_test_all2.txt", "H": "list_test_hard2.txt"}
DIRECTORY_NAMES = {
    "voxceleb1": ("voxceleb1", "vox1"),
    "voxceleb2": ("voxceleb2", "vox2"),
    "sitw": ("sitw", "sitw_database.v4"),
    "librispeech": ("LibriSpeech",),
    "musan": ("musan",),
    "rirs": ("RIRS_NOISES",),
}


@dataclass(frozen=True)
class CorporaSettings:
    """The options of conf/corpora.conf, which explains each."""

    voxceleb1: str = ""
    voxceleb2: str = ""
    sitw: str = ""
    librispeech: str = ""
    musan: str = ""
    rirs: str = ""
    sitw_trials: tuple[str, ...] = SITW_LISTS[:1]
    voxceleb_trials: tuple[str, ...] = tuple(VOXCELEB_LISTS)
    voxceleb_dev_speakers: int = 40
    librispeech_train: tuple[str, ...] = ("train-clean-100", "train-clean-360")
    librispeech_dev: tuple[str, ...] = ("dev-clean",)
    librispeech_eval: tuple[str, ...] = ("test-clean", "test-other")
    train_utterances: int = 0
    openslr: str = "https://www.openslr.org/resources"
    voxceleb_lists: str = "https://www.robots.ox.ac.uk/~vgg/data/voxceleb/meta"

    def __post_init__(self) -> None:
        choices = {"sitw_trials": SITW_LISTS, "voxceleb_trials": VOXCELEB_LISTS}
        for name in (*choices, "librispeech_train", "librispeech_dev", "librispeech_eval"):
            validate_option(bool(getattr(self, name)), name, "one or more names")
            valid_values = choices.get(name, LIBRISPEECH_SUBSETS)
            for value in getattr(self, name):
                require_choice(format_option_name(name), value, valid_values)
        validate_option(self.voxceleb_dev_speakers >= 2, "voxceleb_dev_speakers", "2 or more")
        validate_option(self.train_utterances >= 0, "train_utterances", "0 or more")


@dataclass(frozen=True)
class CorpusLocations:
    """`root_directory` is --corpus. `lists_directory`, in the work dir, stores downloaded lists."""

    settings: CorporaSettings
    root_directory: Path
    lists_directory: Path

    def find_directory(self, corpus: str, is_corpus_root: Callable[[Path], object]) -> Path:
        """Return the directory of `corpus`.

        In order of precedence: the configured path, an existing subdirectory of `root_directory`,
        `root_directory` itself if `is_corpus_root` accepts it, and the default subdirectory.
        """
        if configured_path := getattr(self.settings, corpus):
            return Path(configured_path)
        subdirectories = {
            path.name.lower(): path for path in sorted(self.root_directory.glob("*/"))
        }
        for name in DIRECTORY_NAMES[corpus]:
            if name.lower() in subdirectories:
                return subdirectories[name.lower()]
        if is_corpus_root(self.root_directory):
            return self.root_directory
        return self.root_directory / DIRECTORY_NAMES[corpus][0]

    def download_archive(self, archive: str, member_directory: str, output_directory: Path) -> None:
        """Download one of `ARCHIVES`, and extract its `member_directory` to `output_directory`."""
        url = f"{self.settings.openslr.rstrip('/')}/{archive}"
        path = self.root_directory / Path(archive).name
        print(f"  {output_directory} is missing; downloading it from {url}", file=sys.stderr)
        download.extract_archive(
            download.download_file(url, path, ARCHIVES[archive]), member_directory, output_directory
        )

    def fetch_list_file(self, name: str, root: Path, base_url: str) -> Path:
        """Find the file `name` in or near the corpus `root`, or download it from `base_url`."""
        for directory in (root, root / "meta", root / "trials", self.root_directory):
            if (directory / name).is_file():
                return directory / name
        return download.download_file(f"{base_url.rstrip('/')}/{name}", self.lists_directory / name)


def create_layout_error(corpus: str, root: Path, layout: str) -> BweError:
    cause = "does not contain the corpus" if root.is_dir() else "no such directory"
    return BweError(
        f"{root}: {cause}; set --{corpus} in conf/corpora.conf, or pass its parent directory as "
        f"--corpus. Expected: {layout}"
    )
