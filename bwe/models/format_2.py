"""Read-only access to the ONNX extractor of a format 2 work dir (release 874edf7).

`bwe.recipe.migration` upgrades the rest of such a work dir. This part is separate since commands
below the recipe's layer need it.
"""

import os
from functools import cached_property
from pathlib import Path

from bwe.audio.signal import FULL_SCALE
from bwe.embed.formats.onnx_model import OnnxExtractor
from bwe.embed.formats.onnx_settings import get_conf_path
from bwe.embed.kinds import find_extractor_class
from bwe.errors import BweError
from bwe.models.work_dir import read_json, read_stored_settings
from bwe.util.files import compute_file_digest
from bwe.util.options import Option, Options

_MODEL_COPY = "exp/wide-own/model.onnx"
_MODEL_RECORD = ".stamps/train/wide-own.json"


class Format2Extractor(OnnxExtractor):
    """Has the fixed front end and the identity that the work dir's back end was fitted with."""

    def read_options(self) -> Options:
        options = {
            "front_end": "wespeaker",
            "window_type": "hamming",
            "sample_scale": str(FULL_SCALE),
            "output": self.graph.output_names[-1],
            "all_frames": "true",
        }
        return {name: Option(text, str(self.path)) for name, text in options.items()}

    def format_settings_hint(self) -> str:
        return (
            "this work dir's back end was fitted with these settings; "
            "rerun the recipe to update both"
        )

    @cached_property
    def identity(self) -> str:
        return compute_file_digest(self.path)


def is_format_2_record(record: dict[str, object]) -> bool:
    return bool(record) and "sources" not in record


def is_format_2_model(model_path: Path) -> bool:
    """Return whether `model_path` is the copy that format 2 imported into a work dir.

    A rerun that stops before stage 4 upgrades settings.json but not the copy. The copy's cache
    record then identifies it.
    """
    model_path = Path(os.path.abspath(model_path))  # noqa: PTH100  exp/ may be a symbolic link.
    work_dir = model_path.parent.parent.parent
    if model_path != work_dir / _MODEL_COPY or get_conf_path(model_path).exists():
        return False
    if find_extractor_class(model_path) is not OnnxExtractor:  # An export has its own settings.
        return False
    try:
        settings = read_stored_settings(work_dir)
    except BweError:  # Another program's settings.json.
        return False
    return bool(settings) and (
        settings["version"] == 2 or is_format_2_record(read_json(work_dir / _MODEL_RECORD))
    )
