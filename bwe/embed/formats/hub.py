"""ONNX models from the Hugging Face Hub: hf:OWNER/REPO[/FILE][@REVISION]."""

import re
import sys
from pathlib import Path
from urllib.parse import quote

from bwe.embed.formats.onnx_settings import get_conf_path
from bwe.embed.kinds import CHECKPOINT_EXPORT_HINT, PICKLE_SUFFIXES
from bwe.errors import BweError, format_one_line
from bwe.graphs.runtime import list_weight_files
from bwe.util.files import read_text, write_lines

PREFIX = "hf:"
# The revision follows the file, or else the repository, as in the Hub's own hf:// paths.
_NAME_PATTERN = re.compile(
    r"hf:([^/@]+/[^/@]+)(?:@([^/]+)(?=/.+\.onnx$))?(?:/(.+?))?(?:@(?!.*\.onnx$)(.+))?",
    re.IGNORECASE,
)


def is_on_hub(name: object) -> bool:
    return str(name).startswith(PREFIX)


def fetch_model(name: str) -> Path:
    """Return the local path of Hub model `name`, downloading it on first use.

    A cached name always resolves to the same files, so stored embeddings remain valid.
    """
    import huggingface_hub

    match = _NAME_PATTERN.fullmatch(name)
    if not match or {"", ".", ".."} & set(re.split("[/@]", name.removeprefix(PREFIX))):
        raise BweError(
            f"{name}: write it as hf:OWNER/REPO or hf:OWNER/REPO/FILE.onnx, "
            "optionally followed by @REVISION"
        )
    repo, revision, requested_file = match[1], match[2] or match[4], match[3] or ""
    owner, repo_name = repo.split("/")
    cache = _RepoCache(huggingface_hub.cached_assets_path("bwe", owner, repo_name))
    if model_path := cache.find_model(revision, requested_file):
        return model_path
    try:
        repo_files = huggingface_hub.list_repo_files(repo, revision=revision)
        file = _select_model_file(repo, revision, requested_file, repo_files)
        if not (model_path := cache.find_model(revision, file)):
            url = huggingface_hub.hf_hub_url(repo, file, revision=revision)
            commit = str(huggingface_hub.get_hf_file_metadata(url).commit_hash)
            directory = cache.directory / quote(commit, safe="")
            print(f"Downloading {name} into {directory}; this happens once.", file=sys.stderr)
            model_path = _download_model(repo, commit, file, repo_files, directory)
            cache.record_model(commit, file, model_path)
    except BweError:
        raise
    except Exception as error:  # The HTTP client's errors have no narrower common base class.
        raise BweError(
            f"{name}: cannot be fetched ({format_one_line(error)}); check the name and the "
            "network, and set HF_TOKEN for a gated model"
        ) from None
    for file_name in (file, requested_file):
        cache.record_model(revision, file_name, model_path)
    return model_path


class _RepoCache:
    """One directory per commit, and a marker file for each completely downloaded name."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def _get_marker_path(self, revision: str | None, file: str) -> Path:
        subdirectory = f"@{quote(revision, safe='')}" if revision else ""
        return self.directory / subdirectory / f"{file}.fetched"

    def find_model(self, revision: str | None, file: str) -> Path | None:
        """Return the cached model for `file`, which is "" for the repository's only model."""
        for marker_file in (file, ""):  # Release 16ec67e wrote one marker, and used no commits.
            if (marker_path := self._get_marker_path(revision, marker_file)).exists():
                relative_path = read_text(marker_path).strip()
                model_path = self.directory / relative_path
                if file in (marker_file, relative_path) and model_path.exists():
                    return model_path
        return None

    def record_model(self, revision: str | None, file: str, model_path: Path) -> None:
        relative_path = model_path.relative_to(self.directory).as_posix()
        write_lines(self._get_marker_path(revision, file), [relative_path])


def _download_model(
    repo: str, commit: str, file: str, repo_files: list[str], directory: Path
) -> Path:
    """Download the ONNX `file`, its external weights and its conf file into `directory`."""
    import huggingface_hub

    def download_file(path: Path) -> None:
        relative_path = path.relative_to(directory).as_posix()
        huggingface_hub.hf_hub_download(repo, relative_path, revision=commit, local_dir=directory)

    download_file(model_path := directory / file)
    for path in list_weight_files(model_path):
        download_file(path)
    conf_path = get_conf_path(model_path)
    if conf_path.relative_to(directory).as_posix() in repo_files and not conf_path.exists():
        download_file(conf_path)
    return model_path


def _select_model_file(
    repo: str, revision: str | None, requested_file: str, repo_files: list[str]
) -> str:
    name = f"{PREFIX}{repo}@{revision}" if revision else f"{PREFIX}{repo}"
    onnx_files = sorted(file for file in repo_files if file.lower().endswith(".onnx"))
    if requested_file in onnx_files or (not requested_file and len(onnx_files) == 1):
        return requested_file or onnx_files[0]
    if onnx_files:
        raise BweError(
            f"{name}: contains {', '.join(onnx_files)}; specify one, as in {name}/{onnx_files[0]}"
        )
    if any(file.lower().endswith(PICKLE_SUFFIXES) for file in repo_files):
        raise BweError(
            f"{name}: contains no ONNX file but a PyTorch checkpoint, {CHECKPOINT_EXPORT_HINT}"
        )
    raise BweError(f"{name}: contains no ONNX file; choose a repository that has one")
