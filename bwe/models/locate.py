"""Locating a system's files in a work dir, an unpacked model or the Hugging Face Hub."""

import filecmp
import json
from pathlib import Path

from bwe.backend.compensation import SCORING_FILE
from bwe.backend.model import BACKEND_FILES
from bwe.embed.formats import hub
from bwe.embed.formats.trained import MODEL_FILE, TrainedExtractor
from bwe.embed.kinds import (
    CHECKPOINT_EXPORT_HINT,
    PICKLE_SUFFIXES,
    find_extractor_class,
    list_model_patterns,
)
from bwe.errors import BweError
from bwe.models.work_dir import resolve_extractor_directory
from bwe.training.weights import translate_load_errors
from bwe.util.files import find_files

STUDENT_FILE, ADAPT_RECORD_FILE = "student.onnx", "adapt.json"


def is_adapt_student(model_path: Path) -> bool:
    """Return whether `model_path` is the student that the adapt.json in its directory records.

    That is the directory's only ONNX file, or among several, any with the content of student.onnx.
    """
    if not (record_path := model_path.with_name(ADAPT_RECORD_FILE)).is_file():
        return False
    with translate_load_errors(record_path):
        has_student = "student" in json.loads(record_path.read_bytes()).get("held_back", ())
    directory = model_path.parent
    paths = list(directory.glob(STUDENT_FILE)) or list(directory.glob("*.onnx"))
    return has_student and len(paths) == 1 and filecmp.cmp(paths[0], model_path, shallow=False)


def locate_system(system: Path | str) -> Path:
    """Return the local path of `system`, downloading a Hub model if necessary."""
    return hub.fetch_model(str(system)) if hub.is_on_hub(system) else Path(system)


def _list_model_files(directory: Path) -> list[Path]:
    if (directory / MODEL_FILE).is_file():
        return [directory / MODEL_FILE]
    other_patterns = (
        pattern for pattern in list_model_patterns() if pattern != TrainedExtractor.pattern
    )
    return next(filter(None, (find_files(directory, pattern) for pattern in other_patterns)), [])


def find_model_file(system: Path | str) -> Path:
    """Return the model file in a work dir or an unpacked model, or `system` if it is a file."""
    if (system := locate_system(system)).is_file():
        return system
    model_paths = _list_model_files(directory := resolve_extractor_directory(system))
    if len(model_paths) > 1:
        raise BweError(f"{system}: contains several extractors; pass one, such as {model_paths[0]}")
    if model_paths:
        return model_paths[0]
    for suffix in PICKLE_SUFFIXES:
        for pickle_path in find_files(directory, f"*{suffix}", 1):
            raise BweError(f"{pickle_path}: is a PyTorch checkpoint, {CHECKPOINT_EXPORT_HINT}")
    cause = "contains no extractor" if system.exists() else "no such file or directory"
    raise BweError(
        f"{system}: {cause}; pass a work dir in which ./run.sh completed stage 4, "
        "an unpacked Kaldi model (with a final.raw), an ONNX file or hf:OWNER/REPO"
    )


def find_backend_directory(system: Path | str) -> Path | None:
    """Return the directory of the back-end files of `system`, or None if it has no back end."""
    system = resolve_extractor_directory(locate_system(system))
    if (system / SCORING_FILE).is_file():
        return system
    if system.is_file():
        model_paths, plda_paths = [system], [system.with_name("plda")]
    else:
        model_paths, plda_paths = _list_model_files(system), find_files(system, "plda")
    backend_directories = _select_backend_directories(plda_paths)
    if not backend_directories and len(model_paths) == 1:
        (model_path,) = model_paths
        if root_directory := find_extractor_class(model_path).find_root_directory(model_path):
            backend_directories = _search_root_for_backends(model_path.absolute(), root_directory)
    if len(backend_directories) > 1:
        raise BweError(
            f"{system}: has several back ends "
            f"({', '.join(path.name for path in backend_directories)}); "
            "move all but one out of that directory"
        )
    return backend_directories[0] if backend_directories else None


def list_backend_files(directory: Path) -> list[Path]:
    """Return the scoring file of `bwe adapt` if present, else mean.vec, transform.mat and plda."""
    scoring_path = directory / SCORING_FILE
    return (
        [scoring_path] if scoring_path.is_file() else [directory / name for name in BACKEND_FILES]
    )


def _select_backend_directories(plda_paths: list[Path]) -> list[Path]:
    return [
        path.parent
        for path in plda_paths
        if all(path.with_name(name).is_file() for name in BACKEND_FILES)
    ]


def _search_root_for_backends(model_path: Path, root_directory: Path) -> list[Path]:
    """Search the directory of `model_path`, then `root_directory` except under other models."""
    if nested_directories := _select_backend_directories(find_files(model_path.parent, "plda")):
        return nested_directories
    other_model_directories = [
        path.parent for path in find_files(root_directory, model_path.name) if path != model_path
    ]
    backend_directories = _select_backend_directories(find_files(root_directory, "plda"))
    return [
        directory
        for directory in backend_directories
        if not any(map(directory.is_relative_to, other_model_directories))
    ]
