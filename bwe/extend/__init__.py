"""Bandwidth extenders: narrowband audio in, 16 kHz audio out."""

from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from bwe.audio import Audio
from bwe.errors import BweError, add_error_context
from bwe.extend.base import Extender
from bwe.extend.external import External, pop_external_extenders
from bwe.util.files import compute_file_digest
from bwe.util.options import (
    Option,
    Options,
    build_settings,
    get_field_types,
    make_paths_absolute,
    read_options,
    require_choice,
    require_known_options,
    to_fingerprint_args,
)

METHODS = {
    "up": "bwe.extend.base:Extender",
    "shift": "bwe.extend.shift:Shift",
    "lpas": "bwe.extend.lpas:Lpas",
    "nbwe": "bwe.extend.nbwe:Nbwe",
    "cvae": "bwe.extend.cvae:Cvae",
    "neural": "bwe.extend.neural:Neural",
    "neural_high": "bwe.extend.neural:NeuralHigh",
}
DEFAULT_METHOD = "neural"
STUDENT = "student"
"""The method of conf/bwe.conf that adapts the extractor, and does not modify the audio."""


def get_extender_class(method: str) -> type[Extender]:
    """Return the class of `method`, which is a key of `METHODS`."""
    require_choice("method", method, METHODS)
    return resolve_name(METHODS[method])


@dataclass(frozen=True)
class ExtenderConfig:
    """The contents of conf/bwe.conf: the selected methods, and the options of all methods."""

    methods: tuple[str, ...]
    options: Options
    external_extenders: dict[str, External]
    """User-defined methods, by name."""
    method_location: str = ""
    """The file and line of the --method option."""

    @property
    def student_model(self) -> str:
        return self.options.get("student_model", Option("", "")).text

    def build_extender(self, method: str) -> Extender:
        if method == STUDENT:
            raise BweError("the method student writes no audio; create its model with `bwe adapt`")
        if method in self.external_extenders:
            return self.external_extenders[method]
        cls = get_extender_class(method)
        names = [name for name in get_field_types(cls) if name in self.options]
        return build_settings(cls, {name: self.options[name] for name in names})


def compute_extender_identity(extender: Extender) -> list[object]:
    """Return the version, options and model checksums of `extender`, as JSON-serialisable data."""
    return [
        extender.version,
        to_fingerprint_args(extender),
        list(map(compute_file_digest, extender.list_model_paths())),
    ]


def read_config(*paths: Path | str, overrides: Options | None = None) -> ExtenderConfig:
    """Read and validate files in the format of conf/bwe.conf."""
    options = read_options(*map(Path, paths)) | (overrides or {})
    external_extenders = pop_external_extenders(options, [*METHODS, STUDENT])
    known_names = [
        name for method in METHODS for name in get_field_types(get_extender_class(method))
    ]
    known_names.append("student_model")
    require_known_options(options, ["method", *known_names])
    path_names = [name for name in known_names if name.endswith("_model")]
    options = make_paths_absolute(options, path_names)
    method_option = options.pop("method", Option(DEFAULT_METHOD, ""))
    method_names = method_option.text.lower().replace("-", "_").replace(",", " ").split()
    methods = tuple(dict.fromkeys(method_names))
    with add_error_context(method_option.location):
        for method in methods or ("",):
            require_choice("--method", method, [*METHODS, STUDENT, *external_extenders])
    return ExtenderConfig(methods, options, external_extenders, method_option.location)


def extend(
    samples: np.ndarray, rate: int, method: str = DEFAULT_METHOD, **settings: object
) -> np.ndarray:
    """Extend mono `samples` at `rate` Hz, and return float samples at 16 kHz.

    Wideband input is only resampled. `settings` are the options of `method`.

    >>> wideband = extend(narrowband, 8000, "nbwe", alpha=1.8)
    """
    return get_extender_class(method)(**settings)(Audio.from_array(samples, rate)).samples
