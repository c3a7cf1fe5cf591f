"""Extractors for ONNX models exported by other toolkits or by the recipe."""

import json
import mmap
import shutil
import threading
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bwe.audio import Audio
from bwe.audio.blocks import concatenate_blocks, split_blocks
from bwe.audio.signal import FULL_SCALE
from bwe.embed.extractor import BatchNetwork, WaveformExtractor, validate_embedding
from bwe.embed.formats.onnx_settings import (
    STD_EPSILON,
    OnnxSettings,
    find_signal_and_length_inputs,
    get_conf_path,
    read_conf_options,
    read_settings,
)
from bwe.embed.frame_extractor import (
    FRONT_END_KEY,
    FrameExtractor,
    FrontEnd,
    average_chunk_embeddings,
)
from bwe.embed.networks.xvector import MAX_CHUNK_FRAMES
from bwe.errors import BweError
from bwe.features import Fbank, Mfcc, nemo
from bwe.features.normalise import FeatureArray
from bwe.graphs.runtime import OnnxGraph, list_weight_files
from bwe.training.weights import translate_load_errors
from bwe.util.files import compute_digest, compute_file_digest, write_lines
from bwe.util.options import Options, to_args

if TYPE_CHECKING:
    from bwe.graphs.split import SplitGraph

_CHUNK_SECONDS = 100
_FRAMES_PER_SECOND = MAX_CHUNK_FRAMES // _CHUNK_SECONDS


class ExtractorGraph(OnnxGraph):
    """The full graph in ONNX Runtime, which also provides the inputs, outputs and metadata."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._lock, self._runners = threading.Lock(), dict[str, "OnnxGraph | SplitGraph"]()
        self._file_version = path.absolute(), path.stat().st_mtime_ns

    def __reduce__(self) -> tuple[Callable[[Path, int], ExtractorGraph], tuple[Path, int]]:
        return _load_graph_once, self._file_version

    def get_fastest_runner(self, output_name: str) -> OnnxGraph | SplitGraph:
        """Return a cached `SplitGraph` for `output_name` if that is faster, else `self`."""
        from bwe.graphs.split import SplitGraph

        with self._lock:
            if output_name not in self._runners:
                split_graph = (
                    None if self.is_on_gpu else SplitGraph.from_file(self.path, output_name)
                )
                self._runners[output_name] = split_graph or self
            return self._runners[output_name]


@lru_cache(maxsize=4)
def _load_graph_once(path: Path, mtime_ns: int) -> ExtractorGraph:
    """Cache the graph that a pool's worker unpickles for each task."""
    if path.stat().st_mtime_ns != mtime_ns:
        raise BweError(f"{path}: was modified after the extractor was loaded; load it again")
    return ExtractorGraph(path)


class OnnxExtractor(WaveformExtractor):
    """A WeSpeaker, 3D-Speaker, sherpa-onnx or NeMo export, or a model with waveform input."""

    pattern = "*.onnx"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.graph = ExtractorGraph(path)
        self._signal_input, self._length_input = find_signal_and_length_inputs(self.graph)
        self.settings = read_settings(self.graph, self.read_options())
        self.rate, self.all_frames = self.settings.sample_frequency, self.settings.all_frames
        self.output_name = self.settings.output
        self.assumptions = f"{path}: uses {self.settings.describe()}; {self.format_settings_hint()}"

    def read_options(self) -> Options:
        """Return the options that override the graph's metadata."""
        return read_conf_options(self.path)

    def format_settings_hint(self) -> str:
        return f"override these settings in {get_conf_path(self.path).name} in the same directory"

    @property
    def input_settings(self) -> OnnxSettings:
        return self.settings

    @cached_property
    def _mel_weights(self) -> np.ndarray:
        return nemo.compute_slaney_weights(self.settings.fbank)

    def compute_network_input(self, samples: np.ndarray) -> np.ndarray:
        """Return normalised features, (frames, bins), or samples for a waveform model."""
        settings = self.settings
        if settings.front_end == "waveform":
            frames = _scale_samples(samples, settings.sample_scale)
        elif settings.front_end == "nemo":
            waveform = _scale_samples(samples, settings.sample_scale)
            frames = nemo.compute_log_mel(waveform, settings.fbank, self._mel_weights)
        else:  # `Fbank` scales samples to the 16-bit range, and its column 0 is the energy.
            waveform = _scale_samples(samples, settings.sample_scale / FULL_SCALE)
            frames = settings.fbank(Audio(waveform, self.rate))[:, 1:]
        if settings.normalise == "none":
            return frames
        return _normalise_frames(frames, settings.normalise)

    def build_feed(self, batch: FeatureArray) -> dict[str, FeatureArray]:
        """Return the graph inputs for `batch`, a stack of equal-length network inputs."""
        shape, (clip_count, frame_count) = self._signal_input.shape, batch.shape[:2]
        if self.settings.front_end == "waveform":
            time_axis = 1 if shape[2:] == (1,) else len(shape) - 1
            sizes = [frame_count if axis == time_axis else 1 for axis in range(len(shape))]
            batch = batch.reshape(sizes if len(shape) == 1 else [clip_count, *sizes[1:]])
        elif shape[1] or (not shape[2] and self.settings.front_end == "nemo"):
            batch = batch.swapaxes(1, 2)
        feed = {self._signal_input.name: batch}
        if self._length_input:  # SpeechBrain's float lengths are fractions of the longest clip.
            length_value = 1 if self._length_input.is_float else frame_count
            feed[self._length_input.name] = np.full(
                (clip_count,) * len(self._length_input.shape), length_value
            )
        return feed

    @property
    def _frames_per_second(self) -> int:
        return self.rate if self.settings.front_end == "waveform" else _FRAMES_PER_SECOND

    def vector(self, frames: np.ndarray) -> np.ndarray:
        return average_chunk_embeddings(
            self._embed_chunk, frames, _CHUNK_SECONDS * self._frames_per_second
        )

    def _embed_chunk(self, frames: np.ndarray) -> np.ndarray:
        runner = self.graph.get_fastest_runner(self.output_name)
        return validate_embedding(runner.run([self.output_name], self.build_feed(frames[None]))[0])

    def build_batch_network(self) -> BatchNetwork | None:
        return _build_batch_network(self, self._frames_per_second)

    @cached_property
    def identity(self) -> str:
        file_digests = map(compute_file_digest, self.list_files())
        return compute_digest([*file_digests, to_args(self.settings)])

    def list_files(self) -> list[Path]:
        return [self.path, *list_weight_files(self.path)]

    def save(self, output_directory: Path) -> None:
        super().save(output_directory)
        for weight_path in list_weight_files(self.path):
            output_path = output_directory / weight_path.relative_to(self.path.parent)
            output_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(weight_path, output_path)
        self.write_conf(output_directory / "model.onnx")

    def write_conf(self, model_path: Path) -> None:
        """Write all settings to the conf file of `model_path`, a model with the same graph."""
        write_lines(get_conf_path(model_path), to_args(self.settings))


def _scale_samples(samples: np.ndarray, scale: float) -> np.ndarray:
    if scale == 1:
        return samples
    return concatenate_blocks(block * np.float32(scale) for block in split_blocks(samples))


def _normalise_frames(frames: np.ndarray, normalisation: str) -> np.ndarray:
    """Subtract the clip's mean, and for "mean-variance" divide by its standard deviation."""
    iterate_blocks = partial(split_blocks, frames, 3 * MAX_CHUNK_FRAMES)
    mean = np.float32(
        sum(block.sum(axis=0, dtype=float) for block in iterate_blocks()) / len(frames)
    )
    if normalisation == "mean":
        return concatenate_blocks(block - mean for block in iterate_blocks())
    sum_of_squares = sum(
        np.square(block - mean).sum(axis=0, dtype=float) for block in iterate_blocks()
    )
    std = np.float32(np.sqrt(sum_of_squares / (len(frames) - 1)) + STD_EPSILON)
    return concatenate_blocks((block - mean) / std for block in iterate_blocks())


class ExportedExtractor(FrameExtractor):
    """A network that bwe exported to ONNX, with all front-end settings in its metadata."""

    pattern, output_name = "*.onnx", "embs"

    def __init__(self, path: Path) -> None:
        self.graph = ExtractorGraph(path)
        with translate_load_errors(path):
            metadata = json.loads(self.graph.metadata[FRONT_END_KEY])
            uses_filterbanks = metadata.get("filterbanks", True)
            front_end = FrontEnd.from_json(metadata, Fbank if uses_filterbanks else Mfcc, path)
        super().__init__(path, front_end, partial(average_chunk_embeddings, self._embed_chunk))
        self._first_column = int(uses_filterbanks)  # Column 0 of `Fbank` is the VAD's energy.
        self.is_synthetic = metadata.get("synthetic", False)

    @property
    def input_settings(self) -> FrontEnd:
        return self.front_end

    def compute_network_input(self, samples: np.ndarray) -> np.ndarray:
        """Return the normalised features, (frames, dim), of `samples`, without VAD."""
        return self.front_end.normaliser(self.front_end.features(Audio(samples, self.rate)))

    def build_feed(self, batch: FeatureArray) -> dict[str, FeatureArray]:
        return {"feats": batch[..., self._first_column :]}

    def _embed_chunk(self, frames: np.ndarray) -> np.ndarray:
        runner = self.graph.get_fastest_runner(self.output_name)
        return runner.run([self.output_name], self.build_feed(frames[None]))[0][0]

    def build_batch_network(self) -> BatchNetwork | None:
        return _build_batch_network(self, _FRAMES_PER_SECOND)

    def write_conf(self, model_path: Path) -> None:
        """Do nothing: the settings are in the graph's metadata."""

    @classmethod
    def can_read(cls, path: Path) -> bool:
        """Search the file's bytes for `FRONT_END_KEY`, which is much faster than loading it."""
        if not (super().can_read(path) and path.stat().st_size):
            return False
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            return content.rfind(FRONT_END_KEY.encode()) >= 0


GraphExtractor = OnnxExtractor | ExportedExtractor


def _build_batch_network(extractor: GraphExtractor, frames_per_second: int) -> BatchNetwork | None:
    """Return None if PyTorch cannot run the graph, which then runs in ONNX Runtime."""
    from bwe.embed.formats.onnx_torch import TorchGraph
    from bwe.graphs.torch_module import TorchConversionError

    try:
        graph = TorchGraph(extractor)
    except TorchConversionError:
        return None
    return BatchNetwork(
        graph.embed_batch, range(_CHUNK_SECONDS * frames_per_second + 1), frames_per_second
    )
