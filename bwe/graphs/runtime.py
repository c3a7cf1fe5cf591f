"""An ONNX Runtime session whose errors include the model path."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bwe.errors import BweError, format_one_line
from bwe.jobs.gpus import list_visible_gpus

FINE_TUNED_KEY = "bwe_fine_tuned"
"""The metadata key of a graph whose weights bwe has fine-tuned."""
_NUMPY_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
}


class InputSpec(NamedTuple):
    """An input of a graph. A dynamic axis has size None."""

    name: str
    shape: tuple[int | None, ...]
    dtype: type | None

    @property
    def is_float(self) -> bool:
        return self.dtype in (np.float16, np.float32, np.float64)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(str(size or 'any') for size in self.shape)})"


class OnnxGraph:
    """A single-threaded session, since callers process clips in parallel.

    `model_bytes`, if set, is the serialised graph, and `path` is then used only in errors.
    """

    def __init__(self, path: Path, *, allow_gpu: bool = True, model_bytes: bytes = b"") -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # The caller may have imported it before bwe.
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        self.path, self.is_on_gpu = path, allow_gpu and has_cuda and bool(list_visible_gpus())
        providers = ["CUDAExecutionProvider" if self.is_on_gpu else "CPUExecutionProvider"]
        try:
            self._session = onnxruntime.InferenceSession(model_bytes or path, options, providers)
        except Exception as error:  # ONNX Runtime's errors have no narrower base class.
            raise BweError(
                f"{path}: cannot be loaded ({format_one_line(error)}); "
                "download or export it again, with any external weight files in the same directory"
            ) from None
        self.inputs = [
            InputSpec(
                spec.name, tuple(map(_parse_axis_size, spec.shape)), _NUMPY_DTYPES.get(spec.type)
            )
            for spec in self._session.get_inputs()
        ]
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def run(self, output_names: Sequence[str], feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Cast each array of `feed` to its input's dtype, and return the requested outputs."""
        typed_feed = {
            spec.name: np.asarray(feed[spec.name], spec.dtype, "C") for spec in self.inputs
        }
        try:
            return self._session.run(output_names, typed_feed)
        except Exception as error:
            shapes = ", ".join(str(array.shape) for array in typed_feed.values())
            raise BweError(
                f"{self.path}: fails on input shaped {shapes} ({format_one_line(error)}); "
                "export it with a dynamic time axis"
            ) from None


def _parse_axis_size(axis: object) -> int | None:
    return axis if isinstance(axis, int) and axis > 0 else None


def list_weight_files(path: Path) -> list[Path]:
    """Return the external weight files of ONNX model `path`, which must be under its directory."""
    import onnx

    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except Exception as error:  # onnx does not export protobuf's error class.
        raise BweError(f"{path}: cannot be loaded ({error}); download it again") from None
    locations = {
        entry.value
        for tensor in _iterate_tensors(model.graph)
        for entry in tensor.external_data
        if entry.key == "location"
    }
    for location in locations:
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise BweError(
                f"{path}: loads weights from {location}, outside its directory; export it again"
            )
    return [path.parent / location for location in sorted(locations)]


def _iterate_tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield attribute.t
            if attribute.HasField("g"):
                yield from _iterate_tensors(attribute.g)
