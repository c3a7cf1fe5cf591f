"""Loading of a system's extractor, back end and scorer."""

from pathlib import Path

from bwe.backend import Backend
from bwe.backend.compensation import SCORING_FILE, ChannelCompensation
from bwe.backend.scorer import Scorer
from bwe.embed.extractor import Extractor
from bwe.embed.formats.onnx_model import OnnxExtractor
from bwe.embed.formats.onnx_settings import get_conf_path, read_conf_options
from bwe.embed.function import EmbeddingFunction, FunctionExtractor
from bwe.embed.kinds import find_extractor_class
from bwe.errors import BweError
from bwe.models.format_2 import Format2Extractor, is_format_2_model
from bwe.models.locate import (
    STUDENT_FILE,
    find_backend_directory,
    find_model_file,
    is_adapt_student,
)
from bwe.util.options import Options

SystemLike = Path | str | Extractor | EmbeddingFunction
"""A work dir, a model file or directory, hf:OWNER/REPO, or a waveform-to-embedding callable."""


class _RenamedStudent(OnnxExtractor):
    """A student that was renamed without its conf file."""

    def read_options(self) -> Options:
        return read_conf_options(self.path) or read_conf_options(self.path.with_name(STUDENT_FILE))


def _read_model_file(path: Path) -> Extractor:
    if is_format_2_model(path):
        return Format2Extractor(path)
    extractor_class = find_extractor_class(path)
    has_no_conf = extractor_class is OnnxExtractor and not get_conf_path(path).exists()
    return (_RenamedStudent if has_no_conf and is_adapt_student(path) else extractor_class)(path)


def load_extractor(system: SystemLike, *, all_frames: bool = False) -> Extractor:
    """Load the extractor of `system`. With `all_frames`, non-speech frames are kept."""
    if isinstance(system, str | Path):
        extractor = _read_model_file(find_model_file(system))
    else:
        extractor = system if isinstance(system, Extractor) else FunctionExtractor(system)
    return extractor.copy_without_vad() if all_frames else extractor


def load_plda_backend(system: Path | str) -> Backend:
    """Load the PLDA back end of `system`. Raise `BweError` if it has none."""
    backend_directory = find_backend_directory(system)
    if not backend_directory or (backend_directory / SCORING_FILE).is_file():
        raise BweError(
            f"{system}: has no back end; pass a work dir with a train split that completed stage 6"
        )
    return Backend.read(backend_directory)


def load_scorer(system: Path | str, dim: int | None = None) -> Scorer:
    """Return the adapted or PLDA scorer of `system`, or a cosine scorer if it has neither.

    `dim` is the embedding dimension, if known.
    """
    if not (backend_directory := find_backend_directory(system)):
        return Scorer.create_cosine(dim or load_extractor(system).dim)
    if (scoring_path := backend_directory / SCORING_FILE).is_file():
        scorer = ChannelCompensation.load(scoring_path).build_scorer()
    else:
        scorer = Backend.read(backend_directory).build_scorer()
    scorer.require_dim(dim or len(scorer.mean), Path(system))
    return scorer
