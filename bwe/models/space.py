"""Embedding spaces. Only embeddings of the same space can be scored against each other."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from bwe.backend.compensation import SCORING_FILE
from bwe.data.ark import list_ark_paths
from bwe.embed.extractor import Extractor
from bwe.embed.formats.kaldi_model import KaldiExtractor
from bwe.embed.formats.onnx_model import GraphExtractor
from bwe.embed.frame_extractor import SPACE_KEY
from bwe.embed.kinds import list_model_patterns, read_extractor
from bwe.errors import BweError
from bwe.graphs.runtime import FINE_TUNED_KEY
from bwe.models.load import load_extractor
from bwe.models.locate import ADAPT_RECORD_FILE as ADAPT_RECORD_FILE
from bwe.models.locate import find_backend_directory, find_model_file, is_adapt_student
from bwe.training.weights import translate_load_errors
from bwe.util.files import write_lines

SPACE_FILE = "space.json"


class SpaceRecord(NamedTuple):
    """Metadata of a `bwe embed` output directory. `is_narrowband` is the majority over clips."""

    space: str
    model: str
    is_narrowband: bool


def read_teacher_identity(directory: Path) -> str:
    """Return the identity of the teacher of the `bwe adapt` output in `directory`."""
    with translate_load_errors(directory / ADAPT_RECORD_FILE):
        return json.loads((directory / ADAPT_RECORD_FILE).read_bytes())["original"]


def get_space(extractor: Extractor) -> str:
    """Return the id of an extractor's space: its identity, or its teacher's space.

    A student or an export stores the id in its ONNX metadata. A student of release 16ec67e does
    not, and needs adapt.json in the same directory.
    """
    if isinstance(extractor, GraphExtractor) and SPACE_KEY in extractor.graph.metadata:
        return extractor.graph.metadata[SPACE_KEY]
    if isinstance(extractor, GraphExtractor) and is_adapt_student(extractor.path):
        return read_teacher_identity(extractor.path.parent)
    return extractor.identity


def is_student(extractor: Extractor) -> bool:
    """Return whether `bwe adapt` trained `extractor`, by its metadata or else by adapt.json."""
    return isinstance(extractor, GraphExtractor) and (
        FINE_TUNED_KEY in extractor.graph.metadata or is_adapt_student(extractor.path)
    )


def write_space_record(directory: Path, extractor: Extractor, *, is_narrowband: bool) -> None:
    """Write space.json to `directory`, except for a Python callable, whose identity is unstable."""
    if extractor.list_files():
        record = SpaceRecord(get_space(extractor), extractor.identity, is_narrowband)
        _write_record(directory, record)


def _write_record(directory: Path, record: SpaceRecord) -> None:
    write_lines(directory / SPACE_FILE, [json.dumps({"version": 1} | record._asdict())])


def copy_space_record(scp_path: Path, backend_directory: Path) -> None:
    """Record the space of `scp_path`, if it is known, for the back end that was trained on it."""
    records = _read_space_records([scp_path])
    if records and not (backend_directory / SPACE_FILE).exists():
        _write_record(backend_directory, next(iter(records.values())))


def _read_space_records(scp_paths: Iterable[Path]) -> dict[Path, SpaceRecord]:
    """Read the space.json beside each ark, so that a filtered or merged scp has records too."""
    ark_paths = (path for scp in dict.fromkeys(scp_paths) for path in list_ark_paths(scp))
    return _read_directory_records(dict.fromkeys(path.parent for path in ark_paths))


def _read_directory_records(directories: Iterable[Path]) -> dict[Path, SpaceRecord]:
    records = {}
    for path in filter(Path.is_file, (directory / SPACE_FILE for directory in directories)):
        with translate_load_errors(path):
            content = json.loads(path.read_bytes())
            records[path.parent] = SpaceRecord(*(content[name] for name in SpaceRecord._fields))
    return records


def require_one_space(scp_paths: Iterable[Path], system: Path | None = None) -> None:
    """Raise if `scp_paths` span several spaces, or if the back end of `system` is for another.

    An ark without a space.json is not checked.
    """
    directories = {record.space: path for path, record in _read_space_records(scp_paths).items()}
    if len(directories) > 1:
        first_directory, second_directory, *_ = directories.values()
        raise BweError(
            f"{first_directory} and {second_directory}: contain embeddings of different "
            "spaces, which cannot be scored together; embed both with one model, or with a model "
            "and its student"
        )
    for space, directory in directories.items():
        if system and not _accepts_space(system, space):
            raise BweError(
                f"{directory}: is not in the embedding space that the back end of {system} was "
                "trained for; embed it with that system's extractor, or omit --system"
            )


def _accepts_space(system: Path, space: str) -> bool:
    """Return False if `system` has a back end whose space is known, and is not `space`."""
    if not (backend_directory := find_backend_directory(system)):
        return True
    try:
        model_path = find_model_file(system)
    except BweError:  # A back end from `bwe train-backend`, or from Kaldi.
        records = _read_directory_records([backend_directory]).values()
        return all(record.space == space for record in records)
    extractor = load_extractor(model_path)
    # `KaldiExtractor.save` rewrites the network, so a copy does not have the original's identity.
    if isinstance(extractor, KaldiExtractor) or get_space(extractor) == space:
        return True
    # A work dir also stores the network in Kaldi's format or as ONNX, with other identities.
    paths = (path for pattern in list_model_patterns() for path in model_path.parent.glob(pattern))
    export_paths = (path for path in paths if path.name != SCORING_FILE)
    return any(get_space(read_extractor(path)) == space for path in export_paths)


def require_one_narrowband_model(enrol_scp: Path, test_scp: Path) -> None:
    """Raise if both sides are narrowband and two models embedded them.

    Scoring a teacher against its student is less accurate than using either model for both sides.
    """
    records = _read_space_records([enrol_scp, test_scp]).values()
    if len({record.model for record in records if record.is_narrowband}) > 1:
        raise BweError(
            f"{enrol_scp.parent} and {test_scp.parent}: contain narrowband embeddings from two "
            "models, which raises the EER; embed both with one model, or pass "
            "--centre and --enrol-centre"
        )
