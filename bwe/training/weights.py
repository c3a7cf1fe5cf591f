"""Model files: safetensors, with a model type, a format version and metadata in the header."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from bwe.errors import BweError
from bwe.util.files import write_atomically

FORMAT_VERSION = 3
"""The latest version. Each file records the earliest version that can read it."""


def save_weights(
    path: Path, model_type: str, arrays: Mapping[str, np.ndarray], metadata: Any, version: int = 1
) -> None:
    """Write `arrays` and the JSON-serialisable `metadata` to `path`, atomically."""
    header = json.dumps({"kind": model_type, "version": version, "about": metadata})
    contiguous_arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(safetensors.numpy.save(contiguous_arrays, {"bwe": header}))


def load_weights(path: Path, *model_types: str) -> tuple[dict[str, np.ndarray], Any]:
    """Return the arrays and the metadata of a `save_weights` file of one of `model_types`.

    The metadata's key "kind" holds the file's model type.
    """
    expected_types = " or ".join(model_types)
    if not path.is_file():
        raise BweError(f"{path}: no such {expected_types} file; check the path")
    with translate_load_errors(path), safetensors.safe_open(path, "np") as file:
        header = json.loads((file.metadata() or {})["bwe"])
        if header["kind"] not in model_types:
            raise BweError(
                f"{path}: has the model type {header['kind']!r}; pass a {expected_types} file"
            )
        if (version := header["version"]) > FORMAT_VERSION:
            raise BweError(f"{path}: has format version {version}; upgrade bwe to read it")
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError
        return arrays, header["about"] | {"kind": header["kind"]}


def read_model_type(path: Path) -> str:
    """Return the model type in a file's header, without reading its weights."""
    with translate_load_errors(path), safetensors.safe_open(path, "np") as file:
        return json.loads((file.metadata() or {})["bwe"])["kind"]


@contextmanager
def translate_load_errors(path: Path) -> Iterator[None]:
    """Convert the errors from missing or mismatched contents of `path` to `BweError`."""
    try:
        yield
    except safetensors.SafetensorError, LookupError, ValueError, TypeError, RuntimeError:
        raise BweError(
            f"{path}: is damaged, or was not written by bwe; copy or train it again"
        ) from None


def cache_by_file[T](load: Callable[[Path], T]) -> Callable[[Path], T]:
    """Cache the results of `load` by path and modification time."""
    load_cached = lru_cache(maxsize=8)(
        lambda path, mtime_ns: translate_load_errors(path)(load)(path)
    )
    return wraps(load)(lambda path: load_cached(path, path.exists() and path.stat().st_mtime_ns))
